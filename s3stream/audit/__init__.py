"""What an index holds, and whether its objects are still as it says."""

"""`s3stream doctor`: probes measure, and the verdict is a pure function of their figures."""

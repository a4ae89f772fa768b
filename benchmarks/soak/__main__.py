from benchmarks.soak.supervisor import main

main()

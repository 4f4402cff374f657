from gpumon.cli import main

main()

from benchmarks.process import run_main
from benchmarks.reproduce.command import main

if __name__ == "__main__":
    run_main(main)

"""`make demo`: accuracy on handwritten digits, without and with each paper's method."""

import logging
import sys
from pathlib import Path

from biat_tsc.api import load_config, train
from biat_tsc.utils.logs import configure_logging

COMPARISONS = (("BiAT", "biat", 1), ("TSC", "tsc_cdan", 0))
ROW_FORMAT = "{:6}{:>16}{:>20.1f}{:>10.1f}"


def main(output_directory: Path) -> None:
    def measure_accuracy(method: str, shots: int) -> float:
        config = load_config(f"demo:{method}", {"data.shots": shots})
        return train(config, output_directory / f"{method}-{shots}-shot")["accuracy"]

    rows = []
    for title, method, shots in COMPARISONS:
        accuracies = measure_accuracy("supervised", shots), measure_accuracy(method, shots)
        rows.append(ROW_FORMAT.format(title, shots, *accuracies))
    print("\nAccuracy (%) on handwritten digits, with printed digits as the source\n")
    print("       shots per class  without adaptation      with", *rows, sep="\n")
    print(f"\nEach run has a report: {output_directory}/*/report.html")


if __name__ == "__main__":
    configure_logging(logging.WARNING)
    main(Path(sys.argv[1]))

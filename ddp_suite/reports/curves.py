"""One run's learning curves."""

from matplotlib.ticker import MaxNLocator

from ddp_suite.reports.figures import drawing, shorten
from ddp_suite.reports.scores import headline_metrics
from ddp_suite.runs.folder import RunFolder
from ddp_suite.runs.records import series


def draw_curves(folder: RunFolder) -> None:
    records = folder.read_records()
    result = folder.read_result()
    quantities = ["loss", *headline_metrics(result)]
    with drawing(folder.path / "curves.png", 5 * len(quantities), 3.8) as figure:
        figure.suptitle(shorten(result["name"] or "", 100))
        for axes, quantity in zip(
            figure.subplots(1, len(quantities), squeeze=False)[0], quantities, strict=True
        ):
            for colour, split in enumerate(("train", "val", "test")):
                epochs, values = series(records, f"{split}_{quantity}")
                if epochs:
                    axes.plot(epochs, values, marker=".", color=f"C{colour}", label=split)
            axes.set(xlabel="epoch", ylabel=quantity)
            axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
            if axes.lines:
                axes.legend()

"""Plots as SVG. They have no background, and colours that read on light and on dark pages."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from bench.comparison import SETTINGS
from bench.report import KIB, MIB, size_name
from bench.results import Results
from bench.timings import BUCKETS, PRIVATE, RIVALS, SHARED, TITLES, Case, Survey

if TYPE_CHECKING:  # matplotlib is imported only when there is something to draw
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

INK, PEER, BLUE, ORANGE = "#768390", "#8b949e", "#2f81f7", "#db6d28"
OWN = {SHARED: ("libddp, shared buffers", BLUE), PRIVATE: ("libddp, private buffers", ORANGE)}
PEER_COLOURS = ("#db6d28", "#2da44e", "#1b9aaa", "#a371f7", "#bf8700", "#db61a2", "#e5534b")
HEADLINE_SIZE = 25 * MIB
SIZE_TICKS = (8, 512, 32 * KIB, MIB, 32 * MIB, 1024 * MIB)
STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "libddp",
    "font.size": 11,
    "axes.titlesize": 12,
    "axes.titleweight": "bold",
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    **dict.fromkeys(
        ("text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color"), INK
    ),
}


def curve(
    survey: Survey, dtype: str, above: tuple[str, ...], below: tuple[str, ...]
) -> tuple[list[int], list[float]]:
    cases = sorted(case for case in survey.heats if case[:2] == ("allreduce", dtype))
    points = {case.size: ratio for case in cases if (ratio := survey.ratio(case, above, below))}
    return list(points), list(points.values())


def scale_for_ratios(axes: "Axes", base: int) -> None:
    axes.set_xscale("log", base=2)
    axes.set_yscale("log", base=base)
    axes.axhline(1, color=INK, linewidth=1, linestyle="--")
    low, high = axes.get_xlim()
    ticks = [size for size in SIZE_TICKS if low <= size <= high]
    axes.set_xticks(ticks, [size_name(size) for size in ticks])
    low, high = axes.get_ylim()
    axes.set_ylim(min(low, 0.45), max(high, 4.2))
    axes.yaxis.set_major_formatter("{x:g}\N{MULTIPLICATION SIGN}")
    axes.minorticks_off()
    axes.grid(axis="y", color=INK, alpha=0.2)


def draw_bars(axes: "Axes", survey: Survey, case: Case) -> None:
    styles = OWN | {BUCKETS: ("libddp, gradient buckets", BLUE)}
    styles |= {family: (title, PEER) for family, title in TITLES.items()}
    times = {name: survey.heats[case].best(name) for name in styles}
    ranking = sorted(((time.microseconds, name) for name, time in times.items() if time))[::-1]
    unit, scale = ("ms", 1e3) if ranking[0][0] >= 1e3 else ("µs", 1)
    values = [microseconds / scale for microseconds, _ in ranking]
    titles, colours = zip(*(styles[name] for _, name in ranking), strict=True)
    bars = axes.barh(titles, values, color=colours, height=0.7)
    axes.bar_label(bars, [f"{value:.1f} {unit}" for value in values], padding=4)
    axes.set_title(f"Time for {size_name(case.size)}")
    axes.set_xlim(0, 1.35 * values[0])
    axes.set_xticks([])
    axes.tick_params(length=0)
    axes.spines[["left", "bottom"]].set_visible(False)


def draw_headline(figure: "Figure", results: Results) -> bool:
    survey = results.survey("allreduce")
    if not (sizes := curve(survey, "float32", RIVALS, (PRIVATE,))[0]):
        return False
    figure.set_size_inches(10, 3.7)
    left, right = figure.subplots(1, 2, width_ratios=(1, 1.35))
    size = HEADLINE_SIZE if HEADLINE_SIZE in sizes else sizes[-1]
    draw_bars(left, survey, Case("allreduce", "float32", size))
    for kind, (title, colour) in OWN.items():
        line = curve(survey, "float32", RIVALS, (kind,))
        right.plot(*line, "o-", color=colour, label=title, linewidth=2.2, markersize=4)
    scale_for_ratios(right, 2)
    right.set_title("Speed-up over the fastest peer at each size")
    right.legend(loc="best", labelcolor="linecolor")
    figure.supxlabel(f"float32 allreduce on one host, {survey.place}", fontsize=10)
    return True


def draw_settings(figure: "Figure", results: Results) -> bool:
    panels = [(part, "float32") for part in SETTINGS]
    panels.insert(1, ("allreduce", "bfloat16"))
    surveys = {part: results.survey(part) for part in SETTINGS}
    panels = [(p, dtype) for p, dtype in panels if curve(surveys[p], dtype, RIVALS, (PRIVATE,))[0]]
    if not panels:
        return False
    rows = (len(panels) + 1) // 2
    figure.set_size_inches(10, 1 + 2.7 * rows)
    styles = {SHARED: OWN[SHARED], "probe": ("the fastest probe", INK)}
    styles |= dict(zip(TITLES, zip(TITLES.values(), PEER_COLOURS, strict=True), strict=True))
    lines = {}
    for index, (part, dtype) in enumerate(panels, 1):
        axes = figure.add_subplot(rows, 2, index)
        for name, (title, colour) in styles.items():
            sizes, ratios = curve(surveys[part], dtype, (name,), (PRIVATE,))
            if sizes:
                width = 2.4 if name == SHARED else 1.3
                [lines[title]] = axes.plot(sizes, ratios, color=colour, linewidth=width)
        scale_for_ratios(axes, 10)
        axes.set_title(f"{SETTINGS[part].title}, {dtype}")
    figure.suptitle("Time of an allreduce over libddp's with private buffers: lower is faster")
    figure.legend(lines.values(), lines.keys(), loc="outside lower center", ncols=5)
    return True


def write(results: Results, path_for: Callable[[str], Path]) -> list[str]:
    """Returns the names of those for which there are results."""
    if not results.sections.keys() & SETTINGS.keys():
        return []
    import matplotlib
    from matplotlib.figure import Figure

    written = []
    with matplotlib.rc_context(STYLE):  # type: ignore[arg-type]
        for name, draw in {"headline": draw_headline, "settings": draw_settings}.items():
            if draw(figure := Figure(layout="constrained"), results):
                figure.savefig(path_for(name), transparent=True, metadata={"Date": None})
                written.append(name)
    return written

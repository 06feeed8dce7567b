import csv
import json
import random
import subprocess
import sys

import numpy as np
import pytest
from scipy import stats

from capprov import CapprovError
from capprov.analysis.bin_files import read_bin_files, write_bin_file
from capprov.analysis.compare import compare_files

HEADER = "topic_label,format_label,mean_score,zscore,doc_count\n"


@pytest.fixture(scope="module")
def published(reference_data):
    return sorted((reference_data / "published").glob("*.csv"))


def run_compare(*arguments):
    program = "from capprov_assets.cli import main; main()"
    return subprocess.run([sys.executable, "-c", program, "compare", *arguments], capture_output=True, text=True)


def test_the_command_reproduces_the_appendix(published):
    result = json.loads(run_compare(*published, "--json").stdout)
    r = result["pearson"]["socialiqa"]
    assert [round(r[name], 2) for name in ("mmlu_social_science", "arc_challenge", "mmlu_stem")] == [0.06, 0.21, 0.09]
    delta = {level: found["socialiqa"] for level, found in result["delta"].items()}
    assert {level: round(found["value"], 2) for level, found in delta.items()} == {
        "grid": 0.68,
        "format": 0.70,
        "topic": 0.37,
    }
    assert (round(delta["grid"]["low"], 2), round(delta["grid"]["high"], 2)) == (0.34, 0.96)
    assert (delta["format"]["low"], delta["format"]["high"]) == pytest.approx((0.35, 1.07), abs=0.05)
    assert (delta["topic"]["low"], delta["topic"]["high"]) == pytest.approx((0.13, 0.88), abs=0.05)
    assert delta["grid"]["permutation_p"] == pytest.approx(1e-4, rel=0.01)
    assert [name for name, found in result["delta"]["grid"].items() if found["value"] > 0] == ["socialiqa"]
    gaps = result["gap"]["format"]["socialiqa"] | result["gap"]["topic"]["socialiqa"]
    for label, (value, low, high) in {
        "documentation": (-1.78, -2.43, -1.15),
        "customer_support": (1.34, 0.18, 3.32),
        "social_life": (0.45, 0.19, 0.71),
        "literature": (1.04, -0.13, 2.98),
    }.items():
        assert round(gaps[label]["value"], 2) == value
        assert (gaps[label]["low"], gaps[label]["high"]) == pytest.approx((low, high), abs=0.1)
    loadings = {name: round(value, 2) for name, value in result["register_loading"].items()}
    assert loadings == {"mmlu_social_science": 0.90, "mmlu_stem": 0.80, "arc_challenge": 0.62, "socialiqa": -0.36}
    heaviest = result["leverage"]["socialiqa"]
    assert (heaviest["topic"], heaviest["format"]) == ("literature", "customer_support")
    assert heaviest["variance_share"] == pytest.approx(16.0022**2 / 575, rel=1e-4)


def flat(value, path=()):
    if isinstance(value, dict):
        return {key: leaf for name, child in value.items() for key, leaf in flat(child, (*path, name)).items()}
    return {path: str(value) if isinstance(value, list) else value}


@pytest.mark.parametrize(
    ("delimiter", "encoding", "decimal"), [(",", "utf-8-sig", "."), (";", "cp1252", ","), ("\t", "utf-16", ".")]
)
def test_a_spreadsheets_reordered_copy_gives_the_same_numbers(published, tmp_path, delimiter, encoding, decimal):
    for path in published:
        rows = list(csv.DictReader(path.read_text().splitlines()))
        random.Random(path.name).shuffle(rows)
        with (tmp_path / path.name).open("w", newline="", encoding=encoding) as file:
            writer = csv.writer(file, delimiter=delimiter)
            writer.writerows(
                [
                    ["Bin scores", "", "", "", ""],
                    [],
                    ["Doc Count", "Format Label", "ZScore", "Topic Label", "Mean Score"],
                ]
            )
            for row in rows:
                # The digits that Excel shows, and so saves.
                z, mean = f"{float(row['zscore']):.9f}", f"{float(row['mean_score']):.2E}"
                cells = [row["format_label"], z.replace(".", decimal), row["topic_label"], mean.replace(".", decimal)]
                writer.writerow([row["doc_count"], *cells])
    copies = [tmp_path / path.name for path in reversed(published)]
    assert flat(compare_files(copies, 200)) == pytest.approx(flat(compare_files(published, 200)), abs=1e-7)


def write_map(path, values, topics=3):
    path.parent.mkdir(exist_ok=True)
    z = stats.zscore(values, ddof=1, nan_policy="omit")
    rows = [
        {"topic": f"t{at % topics}", "format": f"f{at // topics}", "mean_score": value, "zscore": z[at], "doc_count": 5}
        for at, value in enumerate(values)
    ]
    empty = {"mean_score": None, "zscore": None, "doc_count": 0}
    write_bin_file(path, [row | empty if np.isnan(row["zscore"]) else row for row in rows])
    return path


def test_statistics_equal_their_definitions_on_a_grid_that_is_not_square(tmp_path):
    values = np.random.default_rng(0).normal(size=(4, 15))
    result = compare_files(
        [write_map(tmp_path / f"{name}.csv", row) for name, row in zip("abcd", values, strict=True)], 100
    )
    z = stats.zscore(values, axis=1, ddof=1)

    def delta(maps):
        r = np.corrcoef(maps)
        return np.mean([r[1, 2], r[1, 3], r[2, 3]]) - r[0, 1:].mean()

    assert result["spearman"]["a"]["c"] == pytest.approx(stats.spearmanr(values[0], values[2]).statistic)
    assert result["delta"]["grid"]["a"]["value"] == pytest.approx(delta(z))
    assert result["delta"]["topic"]["a"]["value"] == pytest.approx(delta(z.reshape(4, 5, 3).mean(1)))
    assert result["delta"]["format"]["a"]["value"] == pytest.approx(delta(z.reshape(4, 5, 3).mean(2)))
    assert result["gap"]["topic"]["a"]["t1"]["value"] == pytest.approx((z[0] - z[1:].mean(0))[1::3].mean())
    assert result["leverage"]["a"]["delta_without"] == pytest.approx(delta(np.delete(z, np.abs(z[0]).argmax(), 1)))
    assert result["register_loading"]["a"] is None


def test_files_give_no_p_value_for_a_map_that_may_only_be_noisier(tmp_path):
    rng = np.random.default_rng(0)
    truth, noise = rng.normal(size=120), {"a": 0.2, "b": 0.2, "c": 0.2, "d": 2}
    paths = [write_map(tmp_path / f"{name}.csv", rng.normal(truth, size)) for name, size in noise.items()]
    found = compare_files(paths, 200)["delta"]["grid"]["d"]
    assert found["permutation_p"] < 0.01 and found["p_value"] is None


def test_studies_with_equal_file_names_and_other_empty_bins(tmp_path):
    first, second = np.random.default_rng(1).normal(size=(2, 12))
    first[0] = second[5] = np.nan
    paths = [
        write_map(tmp_path / "olmo" / "zscored_x.csv", first),
        write_map(tmp_path / "comma" / "zscored_x.csv", second),
    ]
    result = compare_files(paths, 100)
    both = np.isfinite(first + second)
    assert result["pearson"]["olmo/x"]["comma/x"] == pytest.approx(np.corrcoef(first[both], second[both])[0, 1])
    assert result["delta"]["grid"] == {}
    assert "olmo/x has no score for 1 of the 12 bins" in result["notes"][0]


def test_a_table_from_sql_gives_a_map_for_each_benchmark(tmp_path):
    rows = "a,Games,1,2\na,health,2,2\na,religion,4,2\na,politics,0,0\nb,games,4,2\nb,Health,2,2\nb,religion,1,2\n"
    (tmp_path / "all.csv").write_text(f"benchmark,topic,mean_score,doc_count\n{rows}")
    result = compare_files([tmp_path / "all.csv"], 100)
    assert result["bins"] == {"a": 3, "b": 3}
    assert result["spearman"]["a"]["b"] == pytest.approx(-1)


def test_labels_that_look_like_formulas_stay_text_and_come_back(tmp_path):
    labels = ["=1+1", "'=x", '-a,"b"', "None"]
    rows = [
        {"topic": label, "format": "f", "mean_score": at, "zscore": at, "doc_count": 1}
        for at, label in enumerate(labels)
    ]
    write_bin_file(tmp_path / "a.csv", rows)
    cells = [row[0] for row in csv.reader((tmp_path / "a.csv").read_text().splitlines())]
    assert not any(cell.startswith(("=", "-")) for cell in cells)
    assert sorted(read_bin_files([str(tmp_path / "a.csv")]).bins.topics) == sorted(labels)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "a.csv: no rows"),
        ("topic_label,format_label,weight\na,b,1\n", "no column zscore or mean_score"),
        (HEADER + "a,b,1,1,5\na,c,1,inf,5\n", "a.csv:3: zscore is 'inf'"),
        (HEADER + "a,b,1,1,5\na,c,1,nan,5\n", "a.csv:3: this bin has 5 documents but no zscore"),
        (HEADER + "games,faq,1,1,5\nGames,FAQ,2,2,5\n", "a.csv:3: the bin games x faq is already on line 2"),
        (HEADER + 'a,b,1,1.5,5\na,c,1,"1,234",5\n', "a.csv:3: .* the other decimal mark"),
        (HEADER + "a,b,1,1,5\nTotal,,1,1,5\n", "a.csv:3: format_label is empty"),
        (HEADER + "a,b,1,0.1,5\na,c,1,0.1,5\na,d,1,0.1,5\n", "at least two bins with different scores"),
    ],
)
def test_bad_files_are_refused_with_their_line(tmp_path, text, message):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(CapprovError, match=message):
        compare_files([tmp_path / "a.csv"])


def test_a_file_given_twice_or_with_another_taxonomy_is_refused(tmp_path):
    path = write_map(tmp_path / "a.csv", np.arange(6.0))
    with pytest.raises(CapprovError, match="given twice"):
        compare_files([path, path])
    (tmp_path / "b.csv").write_text(HEADER + "x,y,1,1,5\nx,z,2,2,5\n")
    with pytest.raises(CapprovError, match="0 bins in common"):
        compare_files([path, tmp_path / "b.csv"])


@pytest.mark.parametrize("cell", ["−1.5", "(1.5)", "1.5-", "－１．５", " -15E-1 "])
def test_spellings_of_a_negative_number(tmp_path, cell):
    (tmp_path / "a.csv").write_text(f"topic,z\na,{cell}\nb,0\nc,1.5\n", encoding="utf-8")
    assert read_bin_files([str(tmp_path / "a.csv")]).maps["a"].tolist() == [-1, 0, 1]


def test_a_file_that_lost_rows_is_noted(tmp_path):
    path = write_map(tmp_path / "a.csv", np.arange(9.0))
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:-2]))
    assert "Are rows missing?" in compare_files([path], 100)["notes"][0]

import json

import fastformer as ff
from fastformer.backends import reference

CHECK = ("check", "--device", "cpu")


def test_every_op_passes_in_every_dtype(run):
    status, out, _ = run(*CHECK, "--json")
    rows = json.loads(out)["results"]
    assert [(row["name"], row["remark"]) for row in rows if row["status"] != "passed"] == []
    assert status == 0
    assert {backend for row in rows for backend in row["backends"]} == {"cpu"}
    assert len({(row["op"], row["dtype"]) for row in rows}) == len(reference.ops()) * 3


def test_a_crash_is_one_failed_row(run, monkeypatch):
    def crash(*_, **__):
        raise RuntimeError("the kernel would not launch")

    monkeypatch.setattr(ff, "feed_forward", crash)
    status, out, _ = run(*CHECK, "--dtype", "fp32", "feed_forward/silu", "unsmoothed")
    assert status == 1
    assert "- feed_forward/silu+dropout/fp32/67x48x203: the kernel would not launch" in out
    assert "2 passed, 1 failed" in out

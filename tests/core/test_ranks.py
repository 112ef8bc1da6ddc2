"""The same commands under torchrun, on loopback. This file is also the script that the ranks run."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import toy

from tensorret import Index, TensorretError, rerank_file
from tensorret.core import ranks
from tensorret.index import shortlists, updates

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface")
IMAGES = 80


def commands(work, name):
    index = Index(work / name, toy.method(), device="cpu")
    added = len(index.add(work / "photos").added)
    found = [index.search(work / "photos", top=3), *rerank_file(index, work / "photos", work / "list.csv")]
    with pytest.raises(TensorretError, match="query-1"):  # a mistake that only the second rank meets
        index.search([toy.photo(0), 5])
    hits = [[[hit.image, hit.score] for hit in row] for results in found for row in results]
    return {"added": added, "hits": hits, "salt": index.view().collection.models["words"]["salt"].item()}


@pytest.fixture
def work(tmp_path):
    toy.folder(tmp_path / "photos", range(IMAGES))
    rows = [f"{n:03}.png,{(n + k) % IMAGES:03}.png" for n in range(IMAGES) for k in (1, 0)]
    (tmp_path / "list.csv").write_text("\n".join(["query,image", *rows]))
    return tmp_path


def launch(*agents):
    """Run torchrun agents side by side, each with its own arguments."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    tests = str(Path(toy.__file__).parent)
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "PYTHONPATH": tests}
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    started = [subprocess.Popen([*torchrun, "--local-addr=127.0.0.1", *args], env=env) for args in agents]
    try:
        assert [agent.wait(240) for agent in started] == [0] * len(agents)
    finally:
        for agent in started:
            agent.terminate()


def test_two_nodes_share_the_work_and_equal_one_process(work):
    launch(*(["--nnodes=2", f"--node-rank={node}", __file__, work] for node in range(2)))
    assert json.loads((work / "result.json").read_text()) == commands(work, "alone")
    shares = [int((work / f"rank{rank}").read_text()) for rank in range(2)]
    assert sum(shares) == 3 * IMAGES + 1 and min(shares) > IMAGES


def test_a_job_whose_worker_is_killed_resumes(work):
    launch(["--nproc-per-node=2", "--max-restarts=1", __file__, work, "kill"])
    assert json.loads((work / "result.json").read_text()) == commands(work, "alone") | {"added": IMAGES - 32}


def test_the_command_line_writes_one_output(tmp_path, photos):
    from PIL import Image

    (tmp_path / "photos").mkdir()
    for name, pixels in photos.items():
        Image.fromarray(pixels).save(tmp_path / "photos" / f"{name}.jpg")
    keys = [
        f"{key}={tmp_path / value}" for key, value in [("images", "photos"), ("index", "i"), ("output", "o")]
    ]
    launch(["--nproc-per-node=2", "-m", "tensorret", "index", "method=gist", "device=cpu", *keys])
    hits = Index.open(tmp_path / "i").search(tmp_path / "photos", top=1)
    assert [hit.image for (hit,) in hits] == hits.queries == sorted(f"{name}.jpg" for name in photos)
    assert len((tmp_path / "o" / "changes.csv").read_text().splitlines()) == 1 + len(photos)


if __name__ == "__main__":
    folder, extract = Path(sys.argv[1]), toy.Tiles.extract
    updates.COMMIT_SECONDS, shortlists.CHUNK_PAIRS["cpu"] = 0, 20

    def extract_once_then_die(*arguments):
        if toy.extracted:
            os.kill(os.getpid(), signal.SIGKILL)
        return extract(*arguments)

    if sys.argv[2:] and (os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]) == ("1", "0"):
        toy.Tiles.extract = extract_once_then_die
    ranks.lead(lambda: (folder / "result.json").write_text(json.dumps(commands(folder, "shared"))), "cpu")
    (folder / f"rank{os.environ['RANK']}").write_text(str(sum(toy.extracted)))

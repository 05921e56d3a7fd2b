"""What a save does to the file that it replaces, and to the folder around it."""

import errno
import os
import stat
import subprocess
import sys

import pytest
import torch

import tritonexec as tx
from tritonexec.cli.tensors import save_outputs
from tritonexec.utils.atomic import write_atomically

WRITER = """
import sys
from tritonexec.utils.atomic import write_atomically
with write_atomically(sys.argv[1]) as file:
    file.write(b"theirs")
    print(flush=True)
    input()
"""


def graph():
    g = tx.GraphBuilder()
    return g.build(g.input("x", [2], torch.float32) + 1)


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


def save(path, data=b"ours"):
    with write_atomically(path) as file:
        file.write(data)


def paused_writer(path):
    writer = subprocess.Popen(
        [sys.executable, "-c", WRITER, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )
    writer.stdout.readline()
    return writer


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o440], ids=oct)
@pytest.mark.parametrize("is_link", [False, True])
def test_every_writer_keeps_the_mode(mode, is_link, tmp_path):
    for name, write in {
        "graph.json": graph().save,
        "program.tx": tx.compile(graph(), device="cpu").save,
        "outputs.npz": lambda path: save_outputs(str(path), {"y": torch.ones(2)}),
    }.items():
        path, link = tmp_path / name, tmp_path / f"link to {name}"
        path.touch()
        path.chmod(mode)
        link.symlink_to(name)
        write(link if is_link else path)
        assert mode_of(path) == mode and path.stat().st_size and link.is_symlink()


def test_a_private_file_is_private_while_it_is_written(tmp_path):
    (tmp_path / "secret").touch(0o600)
    with write_atomically(tmp_path / "secret"):
        assert [mode_of(path) for path in tmp_path.iterdir()] == [0o600, 0o600]


def test_a_new_file_follows_the_umask(tmp_path):
    (tmp_path / "plain").touch()
    save(tmp_path / ("\N{SNOWMAN}" * 80))
    assert len({mode_of(path) for path in tmp_path.iterdir()}) == 1


def test_the_next_save_removes_a_killed_saves_draft_and_no_other(tmp_path):
    (tmp_path / ".model.notes").touch()
    with paused_writer(tmp_path / "model") as living, paused_writer(tmp_path / "model") as killed:
        killed.kill()
        killed.wait()
        assert len(os.listdir(tmp_path)) == 3
        save(tmp_path / "model")
        assert len(os.listdir(tmp_path)) == 3 and (tmp_path / "model").read_bytes() == b"ours"
        living.communicate(b"\n")
    assert sorted(os.listdir(tmp_path)) == [".model.notes", "model"]
    assert living.returncode == 0 and (tmp_path / "model").read_bytes() == b"theirs"


def test_a_full_disk_leaves_the_old_file(tmp_path):
    save(tmp_path / "model")
    with pytest.raises(tx.Error, match="No space"), write_atomically(tmp_path / "model"):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"ours"]


def test_links_that_form_a_loop_are_refused(tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(tx.Error, match="symbolic links"):
        save(tmp_path / "loop")

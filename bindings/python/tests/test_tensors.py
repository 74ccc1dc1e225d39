"""Tensors through DLPack, with NumPy and with PyTorch."""

import gc
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import nearwire

# PyPI's PyTorch needs gigabytes of CUDA libraries, so the tests use the system's.
TORCH_PYTHON = os.environ.get("TORCH_PYTHON", "/usr/bin/python3")
LARGE = 1 << 20


class Foreign:
    """A tensor of a library that has nothing but DLPack."""

    def __init__(self, array, device=(1, 0)):
        self.array, self.device = array, device

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.device


class BeforeVersion1(Foreign):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


@pytest.fixture
def ends():
    tx, rx = nearwire.channel()
    with rx, tx:
        yield tx, rx
        assert rx.try_recv() is None


@pytest.mark.parametrize("library", [Foreign, BeforeVersion1])
@pytest.mark.parametrize("dtype", ["?", "i1", "u2", "f2", "i4", "f4", "u8", "f8", "c8", "c16"])
def test_every_layout_goes_both_ways(ends, library, dtype):
    tx, rx = ends
    whole = (np.arange(120) % 7).astype(dtype).reshape(2, 3, 4, 5)
    views = [whole, whole.T, whole[:, ::-1, 1:3], whole[..., ::2], whole[1, 2, 3, 4, ...]]
    for sent in [*views, whole[:0], whole[:, :, :0].T, whole[:1, :, :1], whole.swapaxes(0, 1)]:
        tx.send_array(library(sent))
        message = rx.recv()
        for received in [message.array, np.from_dlpack(library(message))]:
            assert received.dtype == sent.dtype and received.shape == sent.shape
            assert np.array_equal(received, sent)


def test_a_tensor_on_a_gpu_is_refused(ends):
    tx, _ = ends
    with pytest.raises(nearwire.Unsupported, match=r"(?s)on a GPU.*\.cpu\(\)"):
        tx.send_array(Foreign(np.zeros(1), device=(2, 0)))


def test_what_is_no_tensor_is_refused(ends):
    tx, rx = ends
    tx.send_array(np.array(["text"]))
    tx.send_array(np.zeros(1, ">f4"))
    tx.send(b"bytes")
    for error in [BufferError, BufferError, nearwire.InvalidData]:
        with pytest.raises(error):
            np.from_dlpack(rx.recv())


@pytest.mark.parametrize("size", [100, LARGE])
def test_a_write_is_seen_by_nobody_else_and_by_no_later_message(size):
    with (
        nearwire.Subscriber("shm://frames") as writer,
        nearwire.Subscriber("shm://frames") as reader,
        nearwire.Publisher("shm://frames") as camera,
    ):
        for value in range(1, 6):
            camera.send_array(np.full(size, value, np.uint8))
            message = writer.recv()
            tensor = np.from_dlpack(message)
            tensor += 100
            assert np.all(tensor == value + 100)
            assert np.all(message.array == value) and np.all(reader.recv_array() == value)


def private_bytes():
    """The memory that this process has written, in bytes."""
    return int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0]) << 10


def test_a_large_tensor_is_no_copy_and_outlives_its_message_and_its_sender():
    tx, rx = nearwire.channel()
    tx.send_array(np.ones(64 * LARGE, np.uint8))
    before = private_bytes()
    tensor = np.from_dlpack(rx.recv())
    assert tensor.all() and private_bytes() - before < 16 * LARGE
    for _ in range(3):
        tx.send_array(np.zeros(64 * LARGE, np.uint8))
        rx.recv()
    tx.close()
    rx.close()
    gc.collect()
    assert tensor.all()


def test_a_capsule_keeps_its_message_only_for_as_long_as_it_lives(ends):
    tx, rx = ends
    tx.send_array(np.zeros(LARGE))
    message = rx.recv()
    references = sys.getrefcount(message)
    kept = [message.__dlpack__(), message.__dlpack__(max_version=(1, 0)), np.from_dlpack(message)]
    copy = np.from_dlpack(message, copy=True)
    assert sys.getrefcount(message) == references + 3
    kept.clear()
    assert sys.getrefcount(message) == references and not copy.any()


def test_a_forked_childs_tensor_never_changes(python):
    program = python(
        """
        import numpy as np
        tx, rx = nearwire.channel()
        tx.send_array(np.ones(1 << 20, np.uint8))
        tensor = np.from_dlpack(rx.recv())
        reused, tell = os.pipe()
        if os.fork() == 0:
            os.read(reused, 1)
            os._exit(int(not tensor.all()))
        del tensor
        for _ in range(5):
            tx.send_array(np.zeros(1 << 20, np.uint8))
            rx.recv()
        os.write(tell, b"!")
        print(os.wait()[1])
        """
    )
    assert program.communicate() == ("0\n", "")


WITH_TORCH = """
import warnings
import nearwire, torch

first, second = nearwire.Subscriber("shm://weights"), nearwire.Subscriber("shm://weights")
tx = nearwire.Publisher("shm://weights")
for dtype in (torch.bfloat16, torch.float16, torch.int64, torch.complex64):
    for rows in (2, 1000):
        sent = (torch.arange(rows * 300) % 50).reshape(rows, 300).to(dtype).T
        tx.send_array(sent)
        tx.send_arrays({"weights": sent})
        received = torch.from_dlpack(first.recv())
        assert received.dtype == dtype and torch.equal(received, sent)
        received.zero_()
        assert torch.equal(torch.from_dlpack(second.recv()), sent)

        named = first.recv().arrays["weights"]
        assert isinstance(named, nearwire.Tensor) == (dtype == torch.bfloat16)
        # PyTorch warns of a read-only array, and then lets the program write to it.
        with warnings.catch_warnings(action="ignore"):
            named = torch.from_dlpack(named) if dtype == torch.bfloat16 else torch.from_numpy(named)
        assert torch.equal(named, sent)
        named.zero_()
        assert second.recv().parts[2][-sent.element_size():] != bytes(sent.element_size())

negated = torch.tensor([1 + 2j]).conj().imag
tx.send_array(negated)
assert torch.from_dlpack(first.recv()).tolist() == [-2]
tx.send_object({"tensor": sent})
assert torch.equal(first.recv_object()["tensor"], sent)
"""


def test_pytorch_sends_receives_and_writes(tmp_path):
    look = "import importlib.util, sys; sys.exit(not importlib.util.find_spec('torch'))"
    if not Path(TORCH_PYTHON).exists() or subprocess.run([TORCH_PYTHON, "-c", look]).returncode:
        assert "CI" not in os.environ, f"{TORCH_PYTHON} has no PyTorch"
        pytest.skip(f"{TORCH_PYTHON} has no PyTorch; run scripts/install, or set TORCH_PYTHON")
    # That Python has its own NumPy, so it is shown this package alone.
    (tmp_path / "nearwire").symlink_to(Path(nearwire.__file__).parent)
    subprocess.run([TORCH_PYTHON, "-B", "-c", WITH_TORCH], cwd=tmp_path, check=True)

import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from conftest import REPOSITORY, has_hopper
from samples import PLAIN

import kbuild
from kbuild.cuda.releases import Release
from kbuild.jit import lookup

EXAMPLES = REPOSITORY / "manifests/build.json"


def cubin_of(target):
    return kbuild.binary(f"{EXAMPLES}#vector_copy", target=target, engine="nvrtc").cubin


def test_the_bytes_need_no_gpu_and_are_safe_across_threads_and_forks():
    wanted = ["H100", "sm_100a"] * 3
    with ThreadPoolExecutor(6) as threads:
        cubins = list(threads.map(cubin_of, wanted))
    with multiprocessing.get_context("fork").Pool(2) as processes:
        assert processes.map(cubin_of, wanted) == cubins
    assert len(set(cubins)) == 2
    found = kbuild.binary(f"{EXAMPLES}#vector_copy", target="9.0", engine="nvrtc")
    assert (found.name, found.cached) == ("vector_copy_sm_90a", True)


def test_errors_say_what_is_wrong(project):
    project.write("k.cu", PLAIN)
    project.write("broken.cu", "__global__ void k() { undeclared(); }")
    project.manifest({}, {"name": "future", "min_cuda": "99.0"}, {"name": "broken", "sources": ["broken.cu"]})
    manifest = project.root / "build.json"
    with pytest.raises(kbuild.SelectionError, match=r"no entry for compute capability 9\.0"):
        kbuild.binary(f"{manifest}#k", target="H100")
    with pytest.raises(kbuild.ToolchainError, match=r"needs CUDA 99\.0"):
        kbuild.binary(f"{manifest}#future", target="B200")
    with pytest.raises(kbuild.CompileError, match="undeclared"):
        kbuild.binary(f"{manifest}#broken", target="B200")
    with pytest.raises(kbuild.DriverError, match="too old"):
        lookup.binary(f"{manifest}#k", 100, None, None, None, Release(11, 8))


@pytest.mark.skipif(not has_hopper(), reason="no GPU")
@pytest.mark.parametrize("engine", ["nvcc", "nvrtc"])
class TestOnAGpu:
    """Every size leaves a partial last tile."""

    dice = np.random.default_rng(0)

    @pytest.fixture
    def cupy(self):
        return pytest.importorskip("cupy")

    def kernel(self, name, engine):
        return kbuild.load(f"{EXAMPLES.parent}#{name}", engine=engine)[name]

    def test_vector_copy_from_another_thread(self, engine, cupy):
        n = 100_003
        source, copy = cupy.zeros(n, "u4"), cupy.zeros(n + 1, "u4")
        self.kernel("fill_pattern", engine)(32, 256, source, n, 7)
        with ThreadPoolExecutor(1) as thread:
            thread.submit(self.kernel("vector_copy", engine), 32, 256, copy, source, n).result()
        np.testing.assert_array_equal(copy.get(), [*(np.arange(n, dtype="u4") + 7) * np.uint32(2654435761), 0])

    def test_rmsnorm_on_torch_tensors(self, engine):
        torch = pytest.importorskip("torch")
        x, weight = self.dice.normal(size=(5, 1001)).astype("f2"), self.dice.normal(size=1001).astype("f2")
        out = torch.empty(x.shape, dtype=torch.half, device="cuda")
        on_gpu = [torch.from_numpy(array).cuda() for array in (x, weight)]
        self.kernel("rmsnorm", engine)(5, 256, out, *on_gpu, 1001, 1e-5, stream=torch.cuda.current_stream())
        wide = x.astype("f8")
        np.testing.assert_allclose(
            out.cpu().numpy(), wide / np.sqrt((wide**2).mean(1, keepdims=True) + 1e-5) * weight, rtol=2e-3, atol=1e-4
        )

    @pytest.mark.parametrize("n", [3 * 2048 + 1001, 2048 + 3])
    def test_tma_tile_sum(self, engine, n, cupy):
        x = self.dice.random(n, "f4")
        sums = cupy.zeros(-(-n // 2048), "f4")
        self.kernel("tma_tile_sum", engine)(len(sums), 256, sums, cupy.asarray(x), n)
        np.testing.assert_allclose(sums.get(), np.add.reduceat(x.astype("f8"), range(0, n, 2048)), rtol=1e-5)

    def test_wgmma_gemm(self, engine, cupy):
        m, n, k = 131, 37, 75
        a, b = (self.dice.normal(size=(rows, k)).astype("f2") for rows in (m, n))
        c = cupy.zeros((m, n), "f4")
        self.kernel("wgmma_gemm", engine)((3, 3), 128, c, cupy.asarray(a), cupy.asarray(b), m, n, k)
        np.testing.assert_allclose(c.get(), a.astype("f8") @ b.astype("f8").T, rtol=1e-4, atol=1e-4)

    def test_saxpy_on_a_buffer_of_cuda_core(self, engine, cupy):
        core = pytest.importorskip("cuda.core")
        device = core.Device()
        device.set_current()
        x, stream = self.dice.random(1001, "f4"), device.create_stream()
        buffer = device.allocate(x.nbytes, stream=stream)
        stream.sync()
        cupy.cuda.runtime.memcpy(int(buffer.handle), x.ctypes.data, x.nbytes, cupy.cuda.runtime.memcpyHostToDevice)
        y = cupy.ones(1001, "f4")
        cupy.cuda.runtime.deviceSynchronize()
        self.kernel("saxpy", engine)(4, 256, y, buffer, 2.5, 1001, stream=stream)
        stream.sync()
        np.testing.assert_allclose(y.get(), 1 + 2.5 * x.astype("f8"), rtol=1e-6)

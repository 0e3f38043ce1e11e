"""What a PyTorch or CuPy user would try, on a GPU."""

import ctypes
import dataclasses
import json
import multiprocessing
import struct
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
from conftest import has_hopper
from samples import FOR_THE_JIT

import kbuild
from kbuild.jit import driver

if not has_hopper():
    pytest.skip("no GPU", allow_module_level=True)
torch, cupy, tvm_ffi = map(pytest.importorskip, ("torch", "cupy", "tvm_ffi"))
LONG = 200_000_000  # cycles


@pytest.fixture(scope="module", params=["nvcc", "nvrtc"])
def load(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("jit")
    (folder / "k.cu").write_text(FOR_THE_JIT)
    kernel = {"name": "k", "sources": ["k.cu"], "targets": ["sm_90a"], "min_cuda": "12.0"}
    (folder / "build.json").write_text(json.dumps({"schema": "kbuild/1", "kernels": [kernel]}))
    return lambda **options: kbuild.load(folder, engine=request.param, **options)


@pytest.fixture(scope="module")
def module(load):
    """Loading a kernel waits for the whole GPU, which would hide a race; so they are all loaded first."""
    loaded = load()
    for name in loaded.names:
        loaded[name]
    torch.cuda._sleep(1)
    torch.ones(8, device="cuda").fill_(2).clone()
    cupy.ones(8, "f4").fill(2)
    return loaded


@pytest.fixture
def y():
    made = torch.ones(8, device="cuda")
    torch.cuda.synchronize()
    return made


def values(tensor, count=2):
    torch.cuda.synchronize()
    return tensor[:count].tolist()


def late_ten(y, stream):
    with torch.cuda.stream(stream):
        torch.cuda._sleep(LONG)
        y.fill_(10)


@pytest.mark.parametrize("factor", [2.0, 2])
def test_a_number_for_a_float(factor, module, y):
    module["scale"](1, 8, y.requires_grad_(), factor, 8)
    assert values(y) == [2, 2]


def test_every_kind_of_parameter(module, y):
    module["kinds"](1, 1, y, 2, True, 2**31, 3, 1.5, struct.pack("ff", 0, 7))
    assert values(y, 6) == [2, 1, 2**31, 3, 1.5, 7]


def test_what_is_refused(module, y):
    for args, message in [
        ((torch.ones(8), 2.0, 8), "argument 1 of scale: it is on the host"),
        ((y[::2], 2.0, 4), "not contiguous"),
        ((cupy.ones(8, "f4")[::2], 2.0, 4), "not contiguous"),
        ((y, 2.0, 2.5), "argument 3 of scale: 2.5 cannot be converted"),
        ((y, y, 8), "no pointer"),
        ((y.double(), 2.0, 8), r"holds float64, and the parameter is float\*"),
        ((y.bfloat16(), 2.0, 8), "holds bfloat16"),
        ((cupy.ones(8), 2.0, 8), "holds float64"),
        ((Exporting(y.int(), None), 2.0, 8), "holds int32"),
        ((OnlyDlpack(y.half()), 2.0, 8), "holds float16"),
        ((OnlyDlpack(y.bfloat16()), 2.0, 8), "holds bfloat16"),
        ((tvm_ffi.from_dlpack(y.double()), 2.0, 8), "holds float64"),
        ((y.reshape(2, 4).T, 2.0, 8), "transposed"),
        ((y, 2.0, 3_000_000_000), "does not fit in int"),
        ((y, 2.0), "takes 3 arguments"),
    ]:
        with pytest.raises(TypeError, match=message):
            module["scale"](1, 8, *args)
    assert values(y) == [1, 1]


@pytest.mark.parametrize("wrap", [lambda y: y, lambda y: Exporting(y, None)], ids=["torch", "interface"])
def test_an_array_on_another_device(wrap, module, y):
    """With one GPU, it is the module that is made to claim another."""
    elsewhere = kbuild.Module(module.binary, driver.device(None)._replace(ordinal=1))
    with pytest.raises(TypeError, match="it is on GPU 0, and the kernel was loaded on GPU 1"):
        elsewhere["scale"](1, 8, wrap(y), 2, 8, stream=0)


def test_names_and_variants(load, module, y):
    for name, expected in (("gemm_reference", 1), ("hidden", 3), ("tile<7>", 7), ("ops::tile<7, float>", 7)):
        module[name](1, 1, y)
        assert values(y, 1) == [expected]
    special = load(defines={"VALUE": 4}, instantiate="ops::tile<3 * 3>")
    special["ops::tile<3 * 3>"](1, 1, y)
    special["gemm_reference"](1, 1, y[1:])
    assert (values(y), len(special.names)) == ([9, 4], len(module.names) + 1)


def test_a_cubin_that_was_cached_without_types(load, module, y):
    old = dataclasses.replace(module.binary, _about=())
    kbuild.Module(old, driver.device(None), lambda name: load(instantiate=name).binary)["scale"](1, 8, y, 2, 8)
    untyped = kbuild.Module(old, driver.device(None))["scale"]
    with pytest.raises(TypeError, match="type is not known"):
        untyped(1, 8, y, 2.0, 8)
    untyped(1, 8, y, ctypes.c_float(2), ctypes.c_int(8))
    assert values(y) == [4, 4]


@pytest.mark.parametrize("shared", [20_000, 160_004])
def test_shared_memory_counts_the_static_share(shared, module, y):
    module["shares"](1, 1, y, shared // 4 - 1, shared=shared)
    assert values(y, 1) == [3]
    with pytest.raises(kbuild.DriverError, match="32768 bytes of static"):
        module["shares"](1, 1, y, 0, shared=220_000)


@pytest.mark.parametrize(
    ("name", "cluster"), [("in_a_cluster", 2), ("in_a_cluster", (16, 1)), ("in_its_cluster", None)]
)
def test_clusters(name, cluster, module, y):
    module[name](16, 1, y, cluster=cluster)
    assert values(y, 1) == [16 if isinstance(cluster, tuple) else 2]


def test_a_cooperative_launch(module, y):
    module["in_step"](8, 1, y, cooperative=True)
    assert values(y, 1) == [7]
    with pytest.raises(kbuild.DriverError, match="all at once"):
        module["in_step"](1 << 20, 1024, y, cooperative=True)


@pytest.mark.parametrize(("programmatic", "seen"), [(True, 5), (False, 1)])
def test_a_dependent_launch_starts_before_the_one_ahead_ends(programmatic, seen, module, y):
    with torch.cuda.stream(torch.cuda.Stream()):
        module["waits"](1, 1, y)
        module["signals"](1, 1, y, programmatic=programmatic)
    assert values(y) == [seen, 5]


@pytest.mark.parametrize("wrap", [lambda y: y, torch.Tensor.data_ptr], ids=["a tensor", "its address"])
def test_torchs_current_stream(wrap, module, y):
    late_ten(y, side := torch.cuda.Stream())
    with torch.cuda.stream(side):
        module["scale"](1, 8, wrap(y), 2.0, 8)
    assert values(y) == [20, 20]


def test_a_graph_captures_the_launch(module, y):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        module["scale"](1, 8, y, 2.0, 8)
    graph.replay()
    graph.replay()
    assert values(y) == [4, 4]


class Exporting:
    def __init__(self, tensor, stream):
        self.__cuda_array_interface__ = {**tensor.__cuda_array_interface__, "version": 3, "stream": stream}


class OnlyDlpack:
    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


@pytest.mark.parametrize("is_named", [False, True])
@pytest.mark.parametrize("kind", ["cupy", "interface", "dlpack"])
def test_the_owners_stream_is_waited_for(kind, is_named, module, y):
    side, other = torch.cuda.Stream(), torch.cuda.Stream()
    array = {"cupy": cupy.asarray(y), "interface": Exporting(y, side.cuda_stream), "dlpack": OnlyDlpack(y)}[kind]
    late_ten(y, side)
    with torch.cuda.stream(side) if kind == "dlpack" else cupy.cuda.Stream.from_external(side):
        module["scale"](1, 8, array, 2.0, 8, stream=other if is_named else None)
    assert values(y) == [20, 20]


def test_a_tensor_of_tvm_ffi_is_checked_and_keeps_its_stream(module, y):
    array = tvm_ffi.from_dlpack(y)
    late_ten(y, side := torch.cuda.Stream())
    with tvm_ffi.use_raw_stream(array.device, side.cuda_stream):
        module["scale"](1, 8, array, 2.0, 8)
    assert values(y) == [20, 20]
    with pytest.raises(TypeError, match="not contiguous"):
        module["scale"](1, 4, tvm_ffi.from_dlpack(y[::2]), 2.0, 4)


def test_an_array_with_only_data_ptr_is_checked(module, y):
    def plain(tensor):
        return types.SimpleNamespace(data_ptr=tensor.data_ptr, shape=tensor.shape, stride=tensor.stride)

    module["scale"](1, 8, plain(y), 2.0, 8)
    assert values(y) == [2, 2]
    with pytest.raises(TypeError, match="not contiguous"):
        module["scale"](1, 4, plain(y[::2]), 2.0, 4)


def test_two_frameworks_on_two_streams(module, y):
    ours, theirs, x = torch.cuda.Stream(), torch.cuda.Stream(), torch.zeros(8, device="cuda")
    array = cupy.asarray(x)
    torch.cuda.synchronize()
    late_ten(x, theirs)
    with torch.cuda.stream(ours), cupy.cuda.Stream.from_external(theirs):
        module["add"](1, 8, y, array)
        array.fill(0)
    assert values(y) == [11, 11]


@pytest.mark.parametrize("wrap", [lambda y: y, cupy.asarray], ids=["torch", "cupy"])
def test_a_repeated_launch_is_checked_as_the_first_was(wrap, module, y):
    scale, array = module["scale"], wrap(y)
    for grid, factor, count in (
        (1, 2.0, 8),
        ((1,), 2.0, 8),
        ([1, 1], 2.0, 8),
        (1, 2, 8),
        (1, 2, 2**31 - 1),
        (1, 2.0, 8.0),
    ):
        scale(grid, (8, 1, 1), array, factor, count)
    for args in ((array[::2], 2.0, 8), (array, 2.0, 2**31), (array, 2.0), (wrap(y.double()), 2.0, 8)):
        scale(1, 8, array, 1.0, 8)
        with pytest.raises(TypeError):
            scale(1, 8, *args)
    assert values(y) == [64, 64]


def test_a_repeated_launch_keeps_its_options_and_its_errors(load, y):
    module = load()
    shares, in_a_cluster = module["shares"], module["in_a_cluster"]
    for shared in (16, 16, 160_004, 160_004):
        shares(1, 1, y.zero_(), shared // 4 - 1, shared=shared)
        assert values(y, 1) == [3]
    for cluster in (None, None, 2, None):
        in_a_cluster(16, 1, y, cluster=cluster)
        assert values(y, 1) == [cluster or 1]
    with pytest.raises(kbuild.DriverError, match="launching in_a_cluster: CUDA_ERROR_INVALID_VALUE"):
        in_a_cluster(1, 2048, y)
    with pytest.raises(TypeError, match="clusters"):
        in_a_cluster(1, 1, y, clusters=2)
    assert isinstance(shares, kbuild.Kernel)


def test_a_thread_with_another_context(module, y):
    module["scale"](1, 8, y, 2.0, 8)
    other = driver.call("cuCtxCreate", None, 0, 0)
    module["scale"](1, 8, y, 2.0, 8)
    assert driver.call("cuCtxGetCurrent") == other
    driver.call("cuCtxDestroy", other)
    assert values(y) == [4, 4]


def test_threads_share_a_kernel(module):
    rows = torch.ones(8, 8, device="cuda")
    with ThreadPoolExecutor(8) as threads:
        list(
            threads.map(
                lambda n: [module["scale"](1, 8, rows[n], n if i == 100 else 1, 8) for i in range(200)], range(8)
            )
        )
    assert values(rows[:, 0], 8) == list(range(8))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_is_told(module, y):
    def launch(address):
        with pytest.raises(kbuild.DriverError, match="forked"):
            module["scale"](1, 8, address, 2.0, 8, stream=0)

    child = multiprocessing.get_context("fork").Process(target=launch, args=(y.data_ptr(),))
    child.start()
    child.join()
    assert child.exitcode == 0

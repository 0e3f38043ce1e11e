import pytest

from kbuild.compiling.plan import translate
from kbuild.cuda import commandline

pytestmark = pytest.mark.usefixtures("toolkit")


@pytest.mark.parametrize("flag", ["-Xcicc=-O0", "-Xcompiler=-funsigned-char", "--no-such-flag"])
def test_nvrtc_refuses_a_flag_that_may_change_device_code(flag):
    with pytest.raises(translate.UntranslatableError):
        translate.for_nvrtc(commandline.parse((flag,)))

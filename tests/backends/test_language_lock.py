"""An interrupt may land anywhere in the patching of `triton.language`."""

from types import SimpleNamespace

import pytest

from tritonexec.backends.triton.language_lock import finish_restoring, patched


@pytest.mark.parametrize("interrupted_write", range(1, 7))
def test_an_interrupt_leaves_no_patch(interrupted_write):
    writes = []

    class Language(SimpleNamespace):
        def __setattr__(self, name, value):
            writes.append(name)
            if len(writes) == interrupted_write:
                raise KeyboardInterrupt
            super().__setattr__(name, value)

    language = Language(a=1, b=2, c=3)
    with pytest.raises(KeyboardInterrupt), patched([(language, name, 0) for name in "abcd"]):
        pass
    assert vars(language) == {"a": 1, "b": 2, "c": 3}


def test_patches_that_were_never_undone_go_before_a_compile():
    language = SimpleNamespace(a=1)
    abandoned = patched([(language, "a", 0)])
    abandoned.__enter__()
    finish_restoring()
    assert language.a == 1
    with patched([(language, "a", 2)]):
        del abandoned
        assert language.a == 2

"""For the tests' own process and for their servers."""

import dataclasses
from functools import cache


def tune_interpreter(patch):
    """Makes the interpreter several times faster, and its `fma` round once, as a GPU's does.

    It patches `triton.language` again for every helper that a kernel calls, where once a launch is enough, and it
    repeats all integer arithmetic in 64 bits for an assertion that is off. It also works out the same few types anew
    for every value.
    """
    from triton.runtime import interpreter

    if interpreter._patch_lang.__name__ != "_patch_lang":  # tuned already
        return
    patch_language, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch_language(function)

    def launch_afresh(self, *args, **kwargs):
        patched.clear()
        return launch(self, *args, **kwargs)

    def fma(self, x, y, z):
        return interpreter.TensorHandle(
            (x.data.astype("float64") * y.data + z.data).astype(z.data.dtype), z.dtype.scalar
        )

    _remember_types(patch, interpreter)
    builder = interpreter.interpreter_builder
    patch.setattr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))
    patch.setattr(interpreter.InterpreterBuilder, "create_fma", fma)
    patch.setattr(interpreter, "_patch_lang", patch_once)
    patch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)


def _remember_types(patch, interpreter):
    core, to_numpy, blocks, tensors = interpreter.tl.core, interpreter._get_np_dtype, {}, {}
    make_block, make_tensor = core.block_type.__init__, core.tensor.__init__
    of_scalar = cache(lambda name: to_numpy(core.dtype(name)))

    def numpy_type(kind):
        return of_scalar(kind.scalar.name) if type(kind.scalar) is core.dtype else to_numpy(kind)

    def block(self, element, shape):
        key = element.name, *(getattr(size, "value", size) for size in shape)
        if key not in blocks:
            make_block(self, element, shape)
            blocks[key] = vars(self).copy()
        vars(self).update(blocks[key], element_ty=element)

    def tensor(self, handle, kind):
        key = tuple(kind.shape) if kind.is_block() else ()
        if key not in tensors:
            make_tensor(self, handle, kind)
            tensors[key] = vars(self).copy()
        vars(self).update(tensors[key], handle=handle, type=kind, dtype=kind.scalar)

    patch.setattr(interpreter, "_get_np_dtype", numpy_type)
    patch.setattr(core.block_type, "__init__", block)
    patch.setattr(core.tensor, "__init__", tensor)

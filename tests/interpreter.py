"""Changes to Triton's interpreter, which runs the kernels where there is no GPU. None of them changes a number."""

import dataclasses

import triton.language as tl
from triton.runtime import interpreter


def accept_integer_masks():
    """Triton 3.9's interpreter spreads a scalar comparison as integers, and then refuses them as an atomic's mask."""
    atomic = interpreter.InterpreterBuilder.create_atomic_rmw

    def with_boolean_mask(self, operation, pointer, value, mask, *rest):
        return atomic(self, operation, pointer, value, type(mask)(mask.data.astype(bool), mask.dtype), *rest)

    interpreter.InterpreterBuilder.create_atomic_rmw = with_boolean_mask


def skip_unread_overflow_flags():
    """It repeats each integer operation in 64 bits, for an assertion that it drops unless it is debugging."""
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)


def remembered(function, key):
    results = {}

    def look_up(*arguments):
        if (name := key(*arguments)) not in results:
            results[name] = function(*arguments)
        return results[name]

    return look_up


def patch_the_language_once_in_a_launch():
    """It searches all of `triton.language` again whenever a kernel calls a function."""
    launch, patch = interpreter.GridExecutor.__call__, interpreter._patch_lang

    def launch_afresh(*arguments, **named):
        interpreter._patch_lang = remembered(patch, lambda function: function.__module__)
        return launch(*arguments, **named)

    interpreter.GridExecutor.__call__ = launch_afresh


def initializer(kind):
    """A function from the arguments of this class to the attributes that its `__init__` sets."""
    initialize = kind.__init__

    def attributes(*arguments):
        initialize(made := object.__new__(kind), *arguments)
        return vars(made)

    return attributes


def describe_each_type_once():
    """It works out the shape, the name and numpy's dtype again for every value."""
    block = remembered(initializer(tl.block_type), lambda element, shape: (str(element), *shape))
    tensor = remembered(initializer(tl.tensor), lambda _, kind: str(kind))
    tl.block_type.__init__ = lambda self, element_ty, shape: vars(self).update(block(element_ty, shape))
    tl.tensor.__init__ = lambda self, handle, type: vars(self).update(tensor(None, type), handle=handle)
    interpreter._get_np_dtype = remembered(interpreter._get_np_dtype, str)


def adapt():
    accept_integer_masks()
    skip_unread_overflow_flags()
    patch_the_language_once_in_a_launch()
    describe_each_type_once()

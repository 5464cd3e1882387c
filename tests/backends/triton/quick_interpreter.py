"""A pytest plugin that spares Triton's interpreter work that changes no result.

Nearly all its time goes into the language's front end, which checks and promotes types before it
asks a builder for the arithmetic. What it asks for depends on types and constants alone. So the
front end runs once for each combination of those, and its requests are replayed after that.
"""

import copy
import dataclasses

import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

_builder = interpreter.interpreter_builder
# It checks every 32-bit sum and product for overflow, and outside debug mode drops the verdict.
_builder.options = dataclasses.replace(_builder.options, sanitize_overflow=False)
_semantic = interpreter.TritonSemantic(_builder)
replaying = True


class Recording:
    """Stands in for the builder during one call. Requests on constants alone are folded."""

    def __init__(self, inputs):
        self._values = list(inputs)
        self._slots = {id(handle): slot for slot, handle in enumerate(inputs)}
        self._requests, self._constants = [], []

    def __getattr__(self, name):
        method = getattr(_builder, name)
        if not callable(method):
            return method

        def request(*arguments):
            result = method(*arguments)
            if name.startswith("create_get_") or any(id(a) in self._slots for a in arguments):
                slots = [self._slot_of(argument) for argument in arguments]
                self._requests.append((method, slots, len(self._values)))
                if result is not None:
                    self._slots[id(result)] = len(self._values)
                self._values.append(result)
            else:
                self._constants.append(result)
            return result

        return request

    def _slot_of(self, value):
        if id(value) in self._slots:
            return self._slots[id(value)]
        if isinstance(value, TensorHandle):
            assert any(value is constant for constant in self._constants), "an unseen input"
        self._values.append(value)
        return len(self._values) - 1

    def replayer(self, result):
        """A function from the handles of other inputs to their result."""
        last, fields, requests = self._slot_of(result.handle), vars(result).copy(), self._requests
        varying = set(self._slots.values())
        blank = [None if slot in varying else value for slot, value in enumerate(self._values)]

        def replay(inputs):
            values = blank.copy()
            values[: len(inputs)] = inputs
            for method, slots, target in requests:
                values[target] = method(*[values[slot] for slot in slots])
            tensor = object.__new__(tl.tensor)
            tensor.__dict__ = {**fields, "handle": values[last]}
            return tensor

        return replay


def _replayed(builtin):
    replayers = {}

    def record(key, arguments, options):
        def distinct(value):  # x·x must not be recorded as a function of one input
            if type(value) is not tl.tensor:
                return value
            inputs.append(copy.copy(value.handle))
            return tl.tensor(inputs[-1], value.type)

        inputs = []
        arguments = [distinct(value) for value in arguments]
        options = {name: distinct(value) for name, value in options.items()}
        recording = Recording(inputs)
        result = builtin(*arguments, **options, _semantic=interpreter.TritonSemantic(recording))
        if type(result) is tl.tensor:
            replayers[key] = recording.replayer(result)
        return result

    def call(*arguments, **options):
        if "_semantic" in options or not replaying:  # the first, when one builtin calls another
            return builtin(*arguments, **{"_semantic": _semantic, **options})
        inputs, key = [], [*options]
        for value in (*arguments, *options.values()) if options else arguments:
            if type(value) is tl.tensor:
                inputs.append(value.handle)
                key.append((value.type.name,))
            else:
                key.append(repr(value))
        replay = replayers.get(key := tuple(key))
        return replay(inputs) if replay else record(key, arguments, options)

    return call


def _patch_attr(owner, name, builtin, builder, scope):
    setattr(owner, name, _replayed(builtin))


def _patch_once(function, patch=interpreter._patch_lang, patched=set()):  # noqa: B006
    """It patches the whole language anew for every launch, `tl.sum` and `tl.max`."""
    if function.__module__ not in patched:
        patched.add(function.__module__)
        patch(function)
    return interpreter._LangPatchScope()


def _numpy_dtype(dtype, look_up=interpreter._get_np_dtype, known={}):  # noqa: B006
    """It builds its table anew for every look-up."""
    if dtype.name not in known:
        known[dtype.name] = look_up(dtype)
    return known[dtype.name]


interpreter._patch_attr = _patch_attr
interpreter._patch_lang = _patch_once
interpreter._get_np_dtype = _numpy_dtype

"""Save and restore the states of random number generators, without drawing from any.

`capture` and `restore` handle the global generators. `get_state` and `set_state` handle a single
generator object. None of them initialises an accelerator or imports NumPy.

Checkpoints store what `capture` returns, which looks like this:

    {"torch": tensor, "random": tuple, "cuda": [tensor for each device], "numpy": dict}
"""

from __future__ import annotations

import contextlib
import ctypes
import random
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from toolz import dissoc

_MT19937_BYTES = 625 * 4  # Its key, and its position in the key.
_last_numpy_state: dict[bytes, Any] = {}  # By the memory of the generator.
_HOST_GENERATORS = {"torch", "random", "numpy"}  # Every other key of a capture is a device type.

# The device types on which a run has had parameters. MPS cannot say whether it is initialised, so
# this is how we know that it is in use.
_device_types_seen: set[str] = set()


def capture() -> dict[str, Any]:
    """The global generators' states: torch, `random`, and accelerators and NumPy if in use."""
    states: dict[str, Any] = {"torch": torch.get_rng_state(), "random": random.getstate()}
    for device_type, backend in accelerators().items():
        states[device_type] = _device_states(backend)
    if numpy := sys.modules.get("numpy"):
        states["numpy"] = _global_numpy_state(numpy.random)
    return states


def restore(states: dict[str, Any]) -> None:
    """Set the global generators from a `capture`. Any key but "torch" may be left out."""
    torch.set_rng_state(states["torch"])
    if "random" in states:
        random.setstate(states["random"])
    for device_type in states.keys() - _HOST_GENERATORS:
        _restore_devices(device_type, states[device_type])
    numpy = sys.modules.get("numpy")
    if numpy and "numpy" in states:
        set_state(numpy.random, states["numpy"])


def _device_states(backend: Any) -> Any:
    if hasattr(backend, "get_rng_state_all"):
        return backend.get_rng_state_all()
    return [backend.get_rng_state()]


def _restore_devices(device_type: str, saved: Sequence[torch.Tensor]) -> None:
    """Set only the generators that have changed, since setting one reseeds cuDNN's RNN dropout."""
    backend: Any = getattr(torch, device_type, None)
    has_many = hasattr(backend, "set_rng_state_all")
    if has_many:
        saved = saved[: backend.device_count()]
    if device_type not in accelerators():
        if has_many:  # torch defers it until the device is first used.
            backend.set_rng_state_all(saved)
        return
    pairs = zip(saved, _device_states(backend), strict=False)
    changed = [index for index, (old, new) in enumerate(pairs) if not torch.equal(old, new)]
    if not changed:
        return
    if not has_many:
        backend.set_rng_state(saved[0])
    elif len(changed) == len(saved):
        backend.set_rng_state_all(saved)
    else:
        for index in changed:
            backend.set_rng_state(saved[index], index)


@contextlib.contextmanager
def preserved(generators: Sequence[Any] = (), but: Sequence[str] = ()) -> Iterator[None]:
    """After the block, put the global generators and `generators` back as they were.

    `but` names the global ones to leave alone, such as "numpy".
    """
    global_states = dissoc(capture(), *but)
    generator_states = [get_state(generator) for generator in generators]
    try:
        yield
    finally:
        restore(global_states)
        for generator, state in zip(generators, generator_states, strict=True):
            set_state(generator, state)


def seed_globals(seed: int, but: Sequence[str] = ()) -> None:
    """Seed the generators that `capture` covers. `but` may name "random" and "numpy"."""
    # `torch.manual_seed` would also reach devices that are not in use, which nothing puts back.
    torch.default_generator.manual_seed(seed % 2**64)
    for backend in accelerators().values():
        seed_devices = getattr(backend, "manual_seed_all", None) or backend.manual_seed
        seed_devices(seed % 2**64)
    if "random" not in but:
        random.seed(seed)
    numpy = sys.modules.get("numpy")
    if numpy and "numpy" not in but:
        numpy.random.seed(seed % 2**32)


def seed(generator: Any, value: int) -> None:
    """Seed one generator of torch, `random` or NumPy."""
    if isinstance(generator, torch.Generator):
        generator.manual_seed(value % 2**64)
    elif hasattr(generator, "seed"):
        generator.seed(value % 2**32)
    else:  # NumPy's `Generator` has no method for it.
        generator.bit_generator.state = type(generator.bit_generator)(value).state


def global_generators() -> dict[str, Any]:
    """The host's global generators, in a form that the functions on one generator take."""
    generators = {"torch": torch.default_generator, "random": random}
    if numpy := sys.modules.get("numpy"):
        generators["numpy"] = numpy.random
    return generators


def get_state(generator: Any) -> Any:
    """The state of one generator of torch, `random` or NumPy."""
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if hasattr(generator, "getstate"):
        return generator.getstate()
    if generator is sys.modules["numpy.random"]:
        return _global_numpy_state(generator)
    if hasattr(generator, "get_state"):  # NumPy's `RandomState`.
        return _arrays_to_lists(generator.get_state(legacy=False))
    return _arrays_to_lists(generator.bit_generator.state)


def plain_state(generator: Any) -> Any:
    """`get_state` with no tensor in it, so that `==` compares it."""
    state = get_state(generator)
    if isinstance(state, torch.Tensor):
        return ctypes.string_at(state.data_ptr(), state.numel())
    return state


def _global_numpy_state(numpy_random: Any) -> Any:
    """NumPy takes 60 us to tell its state, so a look at its memory shows first whether to ask."""
    bit_generator = numpy_random.get_bit_generator()
    if type(bit_generator) is not numpy_random.MT19937:
        return _arrays_to_lists(numpy_random.get_state(legacy=False))
    memory = ctypes.string_at(bit_generator.ctypes.state_address, _MT19937_BYTES)
    state = _last_numpy_state.get(memory)
    if state is None or state["has_gauss"]:  # Taking the number in reserve changes no memory.
        state = _arrays_to_lists(numpy_random.get_state(legacy=False))
        _last_numpy_state.clear()
        _last_numpy_state[memory] = state
    return state


def set_state(generator: Any, state: Any) -> None:
    """Set what `get_state` or `plain_state` has returned."""
    if isinstance(generator, torch.Generator):
        if isinstance(state, bytes):
            state = torch.frombuffer(bytearray(state), dtype=torch.uint8)
        if not torch.equal(generator.get_state(), state):  # It may be a device's global one.
            generator.set_state(state)
    elif hasattr(generator, "setstate"):
        generator.setstate(state)
    elif hasattr(generator, "set_state"):
        _last_numpy_state.clear()
        generator.set_state(state)
    else:
        generator.bit_generator.state = state


def kind_of(generator: Any) -> tuple[str, ...]:
    """What `new_generator` needs to make another like this one. Checkpoints store it."""
    if isinstance(generator, torch.Generator):
        return ("torch", generator.device.type)
    if isinstance(generator, random.Random):
        return ("random",)
    return ("Generator",) if hasattr(generator, "bit_generator") else ("RandomState",)


def new_generator(state: Any, kind: str, device: str = "cpu") -> Any:
    """A generator that `state` fits."""
    if kind == "torch":
        return torch.Generator(device)
    if kind == "random":
        return random.Random()
    import numpy

    # The name comes from a file, so it must not reach just any function.
    known = {one.__name__: one for one in numpy.random.BitGenerator.__subclasses__()}
    make = numpy.random.Generator if kind == "Generator" else numpy.random.RandomState
    return make(known[state["bit_generator"]]())


def _arrays_to_lists(state: Any) -> Any:
    """NumPy's state as plain data, so that a checkpoint loads where NumPy is not installed."""
    if isinstance(state, dict):
        return {key: _arrays_to_lists(value) for key, value in state.items()}
    return state.tolist() if hasattr(state, "tolist") else state


def accelerators() -> dict[str, Any]:
    """The backend of each device type that is in use, such as `{"cuda": torch.cuda}`."""
    built_for = getattr(torch.accelerator.current_accelerator(), "type", "cuda")
    in_use = {}
    for device_type in {"cuda", built_for, *_device_types_seen}:
        backend: Any = getattr(torch, device_type, None)
        if device_type in _device_types_seen or _is_initialized(backend):
            in_use[device_type] = backend
    return in_use


def _is_initialized(backend: Any) -> bool:
    return hasattr(backend, "is_initialized") and backend.is_initialized()


def devices_in_use(tensors: Iterable[torch.Tensor]) -> dict[str, int]:
    """The index of this rank's device for each type of accelerator, such as `{"cuda": 1}`.

    That is the device of the first of `tensors` on that type, or else the current device. From now
    on, `accelerators` counts the tensors' device types as in use.
    """
    tensor_devices: dict[str, int] = {}
    for tensor in tensors:
        if not (tensor.is_cpu or tensor.is_meta):
            tensor_devices.setdefault(tensor.device.type, tensor.device.index or 0)
    for device_type in tensor_devices:
        backend = getattr(torch, device_type, None)
        if hasattr(backend, "get_rng_state"):
            _device_types_seen.add(device_type)
    current_devices = {
        device_type: backend.current_device() if hasattr(backend, "current_device") else 0
        for device_type, backend in accelerators().items()
    }
    return current_devices | tensor_devices


def remap_devices(
    saved: Any, saved_devices: Mapping[str, int], current_devices: Mapping[str, int]
) -> None:
    """Adapt every `capture` within the nested dicts of `saved` to a change of device, in place.

    If a run saved on cuda:0 resumes on cuda:1, then cuda:1 must go on with the random numbers of
    cuda:0. So the two states are swapped. Both mappings come from `devices_in_use`.
    """
    if not isinstance(saved, dict):
        return
    is_capture = "random" in saved
    if is_capture:
        for device_type in saved_devices.keys() & current_devices.keys() & saved.keys():
            old_index = saved_devices[device_type]
            new_index = current_devices[device_type]
            states = list(saved[device_type])
            while len(states) <= new_index:  # The old machine had fewer devices.
                states.append(states[old_index])
            states[old_index], states[new_index] = states[new_index], states[old_index]
            saved[device_type] = states
    for value in saved.values():
        remap_devices(value, saved_devices, current_devices)


def global_generator_objects() -> list[Any]:
    """The objects behind `torch.rand`, `random.random` and `numpy.random.rand`."""
    generators = [torch.default_generator, *torch.cuda.default_generators, vars(random)["_inst"]]
    if numpy_random := sys.modules.get("numpy.random"):
        generators.append(numpy_random.mtrand._rand)
    return generators

"""Makes CPU tensors behave as CUDA tensors do, with CUDA's rules on mixing and copying."""

import torch
from torch.overrides import TorchFunctionMode

from tests.gpu.fake_cuda.runtime import PINNED, device_of, place_of, require, tensor_at, tensors_in

_FACTORIES = {"empty", "zeros", "ones", "full", "arange", "linspace", "eye", "tensor", "as_tensor"}
_FACTORIES |= {"rand", "randn", "randint", "randperm"}
_FROM_HOST_DATA = {"tensor", "as_tensor", "new_tensor"}
# The host needs values from the device for the result, or for the result's shape.
_WAITING = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "__contains__"}
_WAITING |= {"equal", "allclose", "nonzero", "unique", "masked_select", "bincount", "__repr__"}
_WRITING = {
    "__setitem__",
    "__iadd__",
    "__isub__",
    "__imul__",
    "__itruediv__",
    "__iand__",
    "__ior__",
}
_PRODUCTS = {"mm", "bmm", "matmul", "__matmul__", "addmm", "linear"}
_ANY_DEVICES = {"__set__", "_has_compatible_shallow_copy_type"}  # `Module.to` calls them
_CPU = torch.device("cpu")
_UNDELIVERED = 0xA5  # each byte of a download, until the host has waited for it


class CudaTensors(TorchFunctionMode):
    def __init__(self, gpus):
        super().__init__()
        self._gpus = gpus

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if self._gpus.thread.bypassed or name in _ANY_DEVICES:
            return func(*args, **kwargs)
        if name == "__get__":
            return self._attribute(func, args[0])
        if name in ("to", "cpu", "cuda"):
            return self._move(name, *args, **kwargs)
        if name == "copy_":
            return self._copy(*args, **kwargs)
        if name == "is_pinned":
            return place_of(args[0]) == PINNED
        if name in _FACTORIES or name.startswith("new_") or name.endswith("_like"):
            return self._create(func, name, args, kwargs)
        return self._operate(func, name, args, kwargs)

    def _attribute(self, getter, tensor):
        if device := device_of(tensor):
            faked = {"device": device, "is_cuda": True, "is_cpu": False}
            if (name := getattr(getter.__self__, "__name__", "")) in faked:
                return faked[name]
        return getter(tensor)

    def _create(self, func, name, args, kwargs):
        model = args[0] if args and isinstance(args[0], torch.Tensor) else None
        device = kwargs.pop("device", None)
        if device is None:
            device = (
                torch.get_default_device() if model is None else device_of(model) or model.device
            )
        device, pinned = torch.device(device), kwargs.pop("pin_memory", False)
        if device.type != "cuda":
            if name == "as_tensor" and model is not None:
                return self._move("to", model, device, **kwargs)
            made = func(*args, **kwargs, device=device)
            return self._gpus.place(made, PINNED) if pinned else made
        require(not pinned, "only host memory can be pinned")
        device = self._gpus.resolve(device)
        if name == "as_tensor" and model is None and hasattr(args[0], "__cuda_array_interface__"):
            return tensor_at(args[0], device)
        self._check_generator(kwargs, device)
        if name in _FROM_HOST_DATA:
            self._gpus.wait("copying host data to the device")
        made = func(*args, **kwargs, device=_CPU)
        made = self._gpus.place(made.clone() if name == "as_tensor" else made, device)
        if self._gpus.thread.capture and "empty" not in name:
            filled = made.clone()
            self._gpus.submit(lambda target: target.copy_(filled), made)
        return made

    def _move(self, name, tensor, *args, **kwargs):
        here = device_of(tensor) or tensor.device
        there, dtype = kwargs.pop("device", None), kwargs.pop("dtype", None)
        there = there or (here if name == "to" else name)
        for each in args:
            if isinstance(each, torch.dtype):
                dtype = each
            elif isinstance(each, torch.Tensor):
                there, dtype = device_of(each) or each.device, each.dtype
            elif each is not None and not isinstance(each, bool):
                there = each
        there = torch.device(there)
        there = self._gpus.resolve(there) if there.type == "cuda" else there
        if there == here:
            kwargs["dtype"] = dtype or tensor.dtype
            return self._operate(torch.Tensor.to, "to", (tensor,), kwargs)
        moved = tensor.to(_CPU if there.type == "cuda" else there, dtype, **kwargs | {"copy": True})
        if "cuda" in (here.type, there.type):
            self._gpus.wait("a copy between the host and the device")
        return self._gpus.place(moved, there) if there.type == "cuda" else moved

    def _copy(self, target, source, non_blocking=False):
        if not isinstance(source, torch.Tensor) or bool(device_of(target)) == bool(
            device_of(source)
        ):
            return self._operate(torch.Tensor.copy_, "copy_", (target, source), {})
        host, gpus = source if device_of(target) else target, self._gpus
        gpus.outside_capture("a copy between the host and the device")
        target.copy_(source)
        if not non_blocking or place_of(host) != PINNED:
            gpus.wait("a blocking copy")
            return target
        octets = host.view(-1).view(torch.uint8).numpy()
        copied = octets.copy()
        if host is source:
            complaint = "pinned memory was rewritten while a copy could still read it"
            gpus.queue.add(lambda: require((octets == copied).all(), complaint))
        else:
            octets.fill(_UNDELIVERED)
            gpus.queue.add(lambda: octets.__setitem__(..., copied))
        return target

    def _operate(self, func, name, args, kwargs):
        gpus, inputs = self._gpus, tensors_in((args, kwargs))
        devices = {device_of(each) for each in inputs} - {None}
        if not devices:
            self._check_generator(kwargs, _CPU)
            return func(*args, **kwargs)
        require(len(devices) == 1, f"{name} mixes the devices {devices}")
        (device,) = devices
        self._check_generator(kwargs, device)
        require(name not in ("numpy", "__array__"), "NumPy cannot read a CUDA tensor")
        require(name not in _PRODUCTS or inputs[0].is_floating_point(), "CUDA has no such product")
        if name in ("__getitem__", "__setitem__"):
            self._check_indexing(*args)
        else:
            on_host = [each for each in inputs if each.dim() and not device_of(each)]
            require(not on_host, f"{name} mixes a CPU tensor with a CUDA tensor")
        if name in _WAITING:
            gpus.wait(name)
            return self._placed(func(*args, **kwargs), device)

        in_place = name in _WRITING or (name.endswith("_") and not name.endswith("__"))
        if gpus.thread.capture and (in_place or "out" in kwargs):
            gpus.submit(func, *args, **kwargs)
            return kwargs.get("out", args[0])
        result = func(*args, **kwargs)
        made = [each for each in tensors_in(result) if not place_of(each)]
        self._placed(result, device)
        if made and gpus.thread.capture:

            def compute_again(outputs, args, kwargs):
                for old, new in zip(outputs, tensors_in(func(*args, **kwargs)), strict=True):
                    old.copy_(new)

            gpus.submit(compute_again, made, args, kwargs)
        elif made or in_place:
            gpus.queue.add()
        return result

    def _placed(self, result, device):
        for tensor in tensors_in(result):
            if not place_of(tensor):
                self._gpus.place(tensor, device)
        return result

    def _check_indexing(self, tensor, index, value=None):
        indices = tensors_in(index)
        arrays = [each for each in indices if each.dim()]
        if not device_of(tensor):
            require(not any(map(device_of, arrays)), "a CUDA tensor indexes a CPU tensor")
            require(value is None or not arrays, "indexing assigns a CUDA tensor to a CPU tensor")
            self._gpus.wait("reading the device to index the host")
            return
        parts = index if isinstance(index, tuple) else (index,)
        listed = any(isinstance(part, list) for part in parts)
        if listed or any(i.dtype == torch.bool or not i.dim() or not device_of(i) for i in indices):
            self._gpus.wait("indexing with a mask, a list or a host's value")
        if isinstance(value, torch.Tensor) and value.dim() and not device_of(value):
            require(not arrays and not listed, "indexing assigns a CPU tensor to a CUDA tensor")
            self._gpus.wait("assigning host data")

    def _check_generator(self, kwargs, device):
        if generator := kwargs.get("generator"):
            require(generator.device.type == device.type, f"the generator is not for {device}")

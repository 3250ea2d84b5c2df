"""A kernel that lets its successor start at once, and only later copies memory.

A successor that touches either buffer before its griddepcontrol.wait is caught every time.
"""

import ctypes
from functools import cache

import torch

from support.streams import delay
from support.walk import is_hopper

BLOCKS, THREADS = 8, 512  # few, so that the successor finds free SMs
PTX = b"""
.version 8.0
.target sm_90
.address_size 64

.visible .entry late_copy(.param .u64 to, .param .u64 from, .param .u64 bytes, .param .u64 nanoseconds) {
  .reg .pred %again;
  .reg .u16 %byte;
  .reg .u32 %block, %blocks, %thread, %threads;
  .reg .u64 %to, %from, %bytes, %wake, %now, %index, %step, %address;

  griddepcontrol.launch_dependents;
  ld.param.u64 %to, [to];
  ld.param.u64 %from, [from];
  ld.param.u64 %bytes, [bytes];
  ld.param.u64 %wake, [nanoseconds];
  mov.u64 %now, %globaltimer;
  add.u64 %wake, %wake, %now;
SLEEP:
  nanosleep.u32 1000;
  mov.u64 %now, %globaltimer;
  setp.lt.u64 %again, %now, %wake;
  @%again bra SLEEP;

  mov.u32 %block, %ctaid.x;
  mov.u32 %blocks, %nctaid.x;
  mov.u32 %thread, %tid.x;
  mov.u32 %threads, %ntid.x;
  cvt.u64.u32 %index, %thread;
  mad.wide.u32 %index, %block, %threads, %index;
  mul.wide.u32 %step, %blocks, %threads;
COPY:
  setp.lt.u64 %again, %index, %bytes;
  @!%again ret;
  add.u64 %address, %from, %index;
  ld.volatile.u8 %byte, [%address];
  add.u64 %address, %to, %index;
  st.volatile.u8 [%address], %byte;
  add.u64 %index, %index, %step;
  bra COPY;
}
"""
PROGRAMMATIC_STREAM_SERIALIZATION = 6
MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
RESERVED_SHARED_BYTES = 1024  # the driver's share of each block


class LaunchAttribute(ctypes.Structure):
    _fields_ = (("id", ctypes.c_uint64), ("value", ctypes.c_int * 16))


class LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.POINTER(LaunchAttribute)),
        ("attribute_count", ctypes.c_uint),
    )


def _driver(function, *arguments):
    status = getattr(ctypes.CDLL("libcuda.so.1"), function)(*arguments)
    if status != 0:
        raise RuntimeError(f"{function} returned CUDA error {status}")


@cache
def _kernel():
    module, function = ctypes.c_void_p(), ctypes.c_void_p()
    _driver("cuModuleLoadData", ctypes.byref(module), PTX)
    _driver("cuModuleGetFunction", ctypes.byref(function), module, b"late_copy")
    return function


def _launch(to, source, nanoseconds, early, blocks=BLOCKS, shared_bytes=0):
    kernel = _kernel()
    attribute = LaunchAttribute(PROGRAMMATIC_STREAM_SERIALIZATION, (1,))
    stream = torch.cuda.current_stream().cuda_stream
    config = LaunchConfig((blocks, 1, 1), (THREADS, 1, 1), shared_bytes, stream, ctypes.pointer(attribute), int(early))
    values = [ctypes.c_uint64(value) for value in (to.data_ptr(), source.data_ptr(), source.numel(), nanoseconds)]
    pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
    _driver("cuLaunchKernelEx", ctypes.byref(config), kernel, pointers, None)


def late_copy(to, source):
    """Copies between two byte tensors. Where there is no dependent launch, this is a plain copy."""
    if not has_dependent_launch(to.device):
        to.copy_(source)
        return
    _kernel()
    delay(to.device)
    _launch(to, source, 200_000, early=False)


def impatient_copy(to, source):
    """A faulty successor: launched early, it never waits."""
    _launch(to, source, 0, early=True)


def hold_sms(device, count, nanoseconds):
    """Keeps other kernels off `count` SMs, with blocks that take all of their shared memory and copy nothing."""
    shared_bytes = torch.cuda.get_device_properties(device).shared_memory_per_multiprocessor - RESERVED_SHARED_BYTES
    _driver("cuFuncSetAttribute", _kernel(), MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes)
    nothing = torch.empty(0, dtype=torch.uint8, device=device)
    _launch(nothing, nothing, nanoseconds, early=False, blocks=count, shared_bytes=shared_bytes)


def has_dependent_launch(device):
    return is_hopper(device)

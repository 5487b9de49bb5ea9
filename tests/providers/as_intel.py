"""python as_intel.py ARGUMENT...: runs `publisher`, with the CPU's maker given to onnxruntime as Intel.

OpenVINO's plugin offers a device only for Intel's hardware, though its CPU code runs on any x86-64.
"""

import ctypes

import onnxruntime

from publisher.cli.main import main

device = onnxruntime.get_ep_devices()[0].device
# The Python object's first field points to an OrtHardwareDevice, whose second is the maker's number.
maker = ctypes.c_uint32.from_address(
    ctypes.c_void_p.from_address(id(device) + object.__basicsize__).value + 4
)
assert maker.value == device.vendor_id
maker.value = 0x8086
main()

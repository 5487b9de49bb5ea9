"""Makes wine's Direct3D 12, in this process, into a driver that DirectML can use.

Wine reads only the older format of shaders, and has no kernels of a vendor's.
"""

import ctypes
import hashlib
import uuid
from ctypes import POINTER, byref, c_long, c_size_t, c_uint, c_void_p

DEVICE_INTERFACE = uuid.UUID("189819f1-1db6-4b57-be54-1821339b85f7")
FEATURE_LEVEL_11, WRITABLE, OPTIONS_1 = 0xB000, 4, 8
# The places of a device's methods in its table.
CREATE_PIPELINE, CHECK_FEATURE, ENUMERATE_KERNELS = 11, 13, 59

# From onnxruntime 1.18 on, DirectML has one shader in the newer format alone: arithmetic on two packed
# fp32 tensors. This takes its place, for the four operations that our graphs have.
ARITHMETIC_MD5 = ("0e9168841d9dbee9c3ce00f3ab0a76b9", "4c18b66e7fe3741f8ae96db5ea5bd3d4")
ARITHMETIC = b"""
RWBuffer<float4> a : register(u0);
RWBuffer<float4> b : register(u1);
RWBuffer<float4> result : register(u2);
cbuffer Settings : register(b0) { uint first; uint count; uint operation; };

[numthreads(256, 1, 1)]
void main(uint3 thread : SV_DispatchThreadID) {
    uint at = first + thread.x;
    if (at < count) {
        float4 x = a[at], y = b[at], unknown = asfloat(0x7fc00000u);
        result[at] = operation == 0 ? x + y : operation == 1 ? x - y
            : operation == 2 ? x * y : operation == 3 ? x / y : unknown;
    }
}
"""
_kept_alive = []


def _compiled(source):
    """The address and the length of the shader's code."""
    blob = POINTER(POINTER(c_void_p))()
    ctypes.oledll.d3dcompiler_47.D3DCompile(
        source, c_size_t(len(source)), None, None, None, b"main", b"cs_5_0", 0, 0, byref(blob), None
    )
    return [ctypes.WINFUNCTYPE(c_size_t, c_void_p)(blob[0][method])(blob) for method in (3, 4)]


def adapt():
    kernel32, device = ctypes.windll.kernel32, POINTER(POINTER(c_void_p))()
    ctypes.oledll.d3d12.D3D12CreateDevice(None, FEATURE_LEVEL_11, DEVICE_INTERFACE.bytes_le, byref(device))
    # A library that wine unloaded between two sessions would come back unchanged.
    for name in ("d3d12", "d3d12core", "dxgi", "winevulkan"):
        kernel32.LoadLibraryW(name)
    methods = device.contents  # All devices share them.
    kernel32.VirtualProtect(methods, c_size_t(8 * (ENUMERATE_KERNELS + 1)), WRITABLE, byref(c_uint()))

    def replace(place, function, *types):
        """`function` is given the original method, and then that method's arguments."""
        prototype = ctypes.WINFUNCTYPE(c_long, c_void_p, *types)
        original = prototype(methods[place])
        _kept_alive.append(prototype(lambda *arguments: function(original, *arguments)))
        methods[place] = ctypes.cast(_kept_alive[-1], c_void_p).value

    def enumerate_kernels(original, device, count, descriptions):
        """Wine answers with an error."""
        count[0] = 0
        return 0

    def check_feature(original, device, feature, answers, size):
        """Wine claims wave and int64 operations, which need the newer shaders."""
        status = original(device, feature, answers, size)
        if feature == OPTIONS_1:
            answers[0] = answers[5] = 0
        return status

    def create_pipeline(original, device, description, interface, result):
        if hashlib.md5(ctypes.string_at(description[1], description[2])).hexdigest() in ARITHMETIC_MD5:
            description[1], description[2] = _compiled(ARITHMETIC)
        return original(device, description, interface, result)

    replace(ENUMERATE_KERNELS, enumerate_kernels, POINTER(c_uint), c_void_p)
    replace(CHECK_FEATURE, check_feature, c_uint, POINTER(c_uint), c_uint)
    replace(CREATE_PIPELINE, create_pipeline, POINTER(c_size_t), c_void_p, c_void_p)

"""python infer.py MODEL INPUTS.npz OUTPUTS.npz: one run on MIGraphX's reference target, by its C interface.

The outputs are saved in the graph's order.
"""

import ctypes
import os
import sys
from ctypes import POINTER, byref, c_int, c_size_t, c_void_p

import numpy as np

# By their numbers in migraphx.h.
TYPES = {2: np.bool_, 3: np.float16, 4: np.float32, 10: np.int32, 11: np.int64}
NUMBERS = {np.dtype(kind): number for number, kind in TYPES.items()}
library = ctypes.CDLL("libmigraphx_c.so.3")


def call(name, *arguments):
    if status := getattr(library, f"migraphx_{name}")(*arguments):
        sys.exit(f"{name} failed with status {status}")


def result_of(name, *arguments, kind=c_void_p):
    call(name, byref(result := kind()), *arguments)
    return result


def counted(sizes):
    return (c_size_t * len(sizes))(*sizes), c_size_t(len(sizes))


def sizes_of(name, shape):
    sizes, count = POINTER(c_size_t)(), c_size_t()
    call(name, byref(sizes), byref(count), shape)
    return sizes[: count.value]


def array_of(argument):
    shape = result_of("argument_shape", argument)
    dtype = np.dtype(TYPES[result_of("shape_type", shape, kind=c_int).value])
    size = result_of("shape_bytes", shape, kind=c_size_t).value
    data = ctypes.string_at(result_of("argument_buffer", argument), size)
    strides = [each * dtype.itemsize for each in sizes_of("shape_strides", shape)]
    return np.ndarray(sizes_of("shape_lengths", shape), dtype, data, strides=strides)


def main(model, inputs, outputs):
    arrays = {name.encode(): np.ascontiguousarray(array) for name, array in np.load(inputs).items()}
    options, parameters = result_of("onnx_options_create"), result_of("program_parameters_create")
    for name, array in arrays.items():
        call("onnx_options_set_input_parameter_shape", options, name, *counted(array.shape))
        shape = result_of("shape_create", NUMBERS[array.dtype], *counted(array.shape))
        argument = result_of("argument_create", shape, c_void_p(array.ctypes.data))
        call("program_parameters_add", parameters, name, argument)
    program = result_of("parse_onnx", os.fsencode(model), options)
    call("program_compile", program, result_of("target_create", b"ref"), result_of("compile_options_create"))
    results = result_of("program_run", program, parameters)
    count = result_of("arguments_size", results, kind=c_size_t).value
    np.savez(outputs, *(array_of(result_of("arguments_get", results, c_size_t(at))) for at in range(count)))


if __name__ == "__main__":
    main(*sys.argv[1:])

"""The circuit round a crossbar's devices: wires, real converters, and repeats after clipping."""

"""The conductances of a crossbar's devices, on their way to a lab and back."""

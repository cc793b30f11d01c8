"""Checks a model's port module by module, each on the inputs that it really got.

docs/explanation/models.md gives the method. Every file here needs PyTorch.

- `modules`: walks a module's arguments and outputs, and steps into its calls.
- `recording`: what the port's modules took and gave. `live` and `dumps` each make one.
- `calls`: the reference's tree of calls, with the port's tensors paired to it. `weights` pairs the rest.
- `replay`: one call's own code as a function, with its children's outputs taken from the port.
- `verdicts`: judges such a function, and `backward` its gradients.
- `fusion` finds modules that share out their work in another way. `blame` decides whose a failure is.
- `gaps`: what the port lacks, or did not show.
- `accumulated`: the error that has built up. `check` runs all of these, and builds the report.
"""

"""The main loops. Each module has its `rules` for a configuration, and `emit`, which writes its kernel.

| loop        | for                  | the weights come               | and are multiplied by     |
|-------------|----------------------|--------------------------------|---------------------------|
| `streaming` | small M              | 16 whole rows at a time        | `mma.sync`, `dp4a` or FMA |
| `wgmma`     | sm_90a               | in k-tiles, by TMA             | `wgmma`                   |
| `tcgen05`   | sm_100a, if asked    | in k-tiles, by TMA             | `tcgen05.mma`             |
| `mma`       | every other target   | in k-tiles, by `cp.async`      | `mma.sync`                |
| `sgemm`     | plain f32            | in k-tiles, through registers  | FMA                       |
| `simt`      | exact f32 arithmetic | straight from global memory    | FMA                       |
"""

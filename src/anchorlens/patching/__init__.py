"""Q-/A-anchored knockout and activation patching, and the other analyses that edit a pass.

| File | Asks |
|---|---|
| anchored_knockout.py | Does hiding the question flip the verdict? That makes an example Q-anchored or A-anchored |
| anchored_patching.py | What does patching the question or the answer do, layer by layer, in each of the two groups? |
| knockout_sweep.py | In which layers does hiding a span matter? |
| heads.py | Which heads carry a span to the readout? |
| causal_trace.py | Which activation brings the answer back after noise on the subject? |
| intervene.py | What does the user's own edit do? |
| prompt.py, patch_map.py | The same questions for one prompt |
"""

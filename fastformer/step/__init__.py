"""`TrainingStep`: forward, backward and the optimizer, with the first two as CUDA graphs.

| File          | Job                                                                    |
| training_step | the public class: precision, loss scaling, accumulation, the optimizer |
| passes        | one forward and backward pass                                          |
| batches       | what a batch's tensors are, how many tokens they hold, and padding     |
| sizes         | the few sizes that batches are rounded up to                           |
| graphs        | finds or makes the graph for a batch                                   |
| proof         | holds one pass's results to another's                                  |
| model_state   | what a graph takes for granted about the model                         |
| card          | all that touches torch's CUDA graphs                                   |
"""

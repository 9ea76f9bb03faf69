"""Adds up the ranks' numbers over gloo, and prints the sum on each."""

import sys

import torch
import torch.distributed

torch.distributed.init_process_group("gloo")
total = torch.tensor([torch.distributed.get_rank() + 1])
torch.distributed.all_reduce(total)
sys.stdout.write(f"sum {total.item()}\n")
torch.distributed.destroy_process_group()

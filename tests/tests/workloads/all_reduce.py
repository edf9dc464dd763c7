import socket

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
total = torch.tensor([dist.get_rank() + 1])
dist.all_reduce(total)
print(f"RESULT {socket.gethostname()} has the sum {total.item()}")
dist.destroy_process_group()

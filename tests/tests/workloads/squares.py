import socket

from dask.distributed import Client
from dask_jobqueue import SLURMCluster

if __name__ == "__main__":
    with SLURMCluster(cores=2, processes=1, memory="2GB", walltime="00:10:00") as cluster, Client(cluster) as client:
        cluster.scale(jobs=2)
        client.wait_for_workers(2)
        squares = client.map(pow, range(100), [2] * 100)
        total = client.submit(sum, squares).result()
        print(f"RESULT {total} from", *sorted(client.run(socket.gethostname).values()))

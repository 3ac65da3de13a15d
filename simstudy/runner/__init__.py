"""Plan blocks of work and execute them: in this process, in a pool, in shards or on Dask."""

"""Works out where the scheduler could place a pod. No I/O."""

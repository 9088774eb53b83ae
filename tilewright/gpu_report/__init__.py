"""All that a few minutes on a GPU can tell: `check`, then `bench`, in processes that may crash or hang."""

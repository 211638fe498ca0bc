from qtorch.bridges.pennylane.execution import Executor as Executor

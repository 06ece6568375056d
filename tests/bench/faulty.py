"""Backends that misbehave, and a worker that has them."""

import os
import time

import attnkit
from attnkit.backends.reference import backend as reference
from attnkit.bench import worker


class Faulty(attnkit.Backend):
    """The reference, with `fault` applied to each result of one op."""

    def __init__(self, name, fault, op="forward"):
        self.name, self.fault, self.op = name, fault, op
        self.capabilities = reference.capabilities

    def kernel(self, problem, knobs):
        right = reference.kernel(problem, reference.variants(problem)[0])
        return lambda call: self.fault(right(call)) if problem.op == self.op else right(call)


def serve(request, connection):
    attnkit.register_backend(Faulty("crashing", lambda result: os._exit(7)))
    attnkit.register_backend(Faulty("hanging", lambda result: time.sleep(600)))
    worker.serve(request, connection)

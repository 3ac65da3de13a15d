"""Compile a kernel and its helpers as one unit.

Left alone, numba optimises each helper and makes machine code of it, and then does both again in
every function that calls it. Here a helper is only translated to LLVM's language. Each kernel takes
private copies, and is optimised once. That takes less time, and lets LLVM drop the arguments that a
helper does not read. numba documents the hook under "Customizing the Compiler".
"""

import re
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import llvmlite.binding as llvm
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler

from simstudy.core import rare_collections

HEAD = re.compile(r"^(define .*\))", re.MULTILINE)  # of a function, up to its attributes


class _KernelCode(JITCodeLibrary):  # type: ignore[misc]
    """A function's text in LLVM's language. It is built once machine code is asked for."""

    is_compact = False

    def __init__(self, codegen: Any, name: str) -> None:
        super().__init__(codegen, name)
        self.texts: list[str] = []
        self.callees: list[Any] = []
        self.enable_object_caching()

    def add_ir_module(self, module: Any) -> None:
        self.texts.append(str(module))

    def add_linking_library(self, library: Any) -> None:
        self.callees.append(library)

    def with_helpers(self, seen: set[Any]) -> Iterator["_KernelCode"]:
        seen.add(self)
        yield self
        for callee in self.callees:
            if isinstance(callee, _HelperCode) and callee not in seen:
                yield from callee.with_helpers(seen)

    def _parsed(self, text: str) -> Any:
        return llvm.parse_assembly(HEAD.sub(r"\1 optsize", text) if self.is_compact else text)

    def finalize(self) -> None:
        parts = list(self.with_helpers(set()))
        whole, *own = map(self._parsed, self.texts)
        copies = [self._parsed(text) for part in parts[1:] for text in part.texts]
        private = {f.name for module in copies for f in module.functions if not f.is_declaration}
        for module in own + copies:
            whole.link_in(module)
        self.add_llvm_module(whole)
        for callee in (callee for part in parts for callee in part.callees):
            if not isinstance(callee, _HelperCode):
                super().add_linking_library(callee)
        for function in self.get_defined_functions():
            if function.name in private:
                function.linkage = "internal"
        super().finalize()


class _CompactCode(_KernelCode):
    is_compact = True


class _HelperCode(_KernelCode):
    """Python never calls a helper, so it needs neither an address nor an environment."""

    codegen = SimpleNamespace(set_env=lambda *_: None)

    def get_pointer_to_function(self, name: str) -> int:
        return 0


class KernelCompiler(Compiler):  # type: ignore[misc]
    code: type[_KernelCode] = _KernelCode

    def compile_extra(self, function: Any) -> Any:
        self.state.library = self.code(self.state.targetctx.codegen(), function.__qualname__)
        with rare_collections():
            return super().compile_extra(function)


class CompactCompiler(KernelCompiler):
    code = _CompactCode


class HelperCompiler(KernelCompiler):
    code = _HelperCode

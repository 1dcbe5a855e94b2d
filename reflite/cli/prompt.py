"""The prompt of `reflite debug`. Each command's docstring is its help."""

import cmd
import inspect
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain
from typing import Any, ClassVar

import numpy as np

from reflite.cli import console
from reflite.cli.scope import Scope
from reflite.debug.breakpoints import node_at, nodes_in_layer
from reflite.debug.debugger import Debugger, Stop
from reflite.errors import RefliteError, UsageError
from reflite.files import decode_text
from reflite.model.layers import layer_of
from reflite.policy.sizes import node_bound
from reflite.report import debugger as shown
from reflite.report.text import table, wrapped

_PLACE = re.compile(r"(?:([0-9]{1,9}):)?([0-9]{1,9})")


class Prompt(cmd.Cmd):
    prompt = "(reflite) "
    aliases: ClassVar[dict[str, str]] = {
        **{name[0]: name for name in ("next", "step", "continue", "break", "print", "where", "list", "info", "help")},
        **{"r": "out", "return": "out", "bt": "where", "cl": "clear", "q": "quit", "exit": "quit", "EOF": "quit"},
    }

    def __init__(self, debugger: Debugger, twin: Debugger | None = None) -> None:
        super().__init__()
        self.debugger, self.twin, self.scope = debugger, twin, Scope(debugger, twin)
        self._blundered = self._met_error = False

    def converse(self) -> int:
        """Take commands until the user quits or the script ends. Returns the exit status."""
        console.say(shown.stop_text(self.debugger))
        if sys.stdin is not None and sys.stdin.isatty():
            console.say("Type `help` for the commands.")
            while not self._interact():
                console.say("")
            return console.FAULT if self._met_error else console.FINE
        for line in _script():
            if line and not line.startswith("#"):
                console.say(self.prompt + line)
                if self.onecmd(line):
                    break
        return console.CANNOT if self._blundered else console.FAULT if self._met_error else console.FINE

    def _interact(self) -> bool:
        """False if Ctrl-C ended it."""
        with suppress(ImportError):
            import readline

            readline.set_completer_delims(" \t")  # tensor names hold slashes, colons and semicolons
        with suppress(KeyboardInterrupt):
            self.cmdloop()
            return True
        return False

    def parseline(self, line: str) -> tuple[str | None, str | None, str]:
        name, argument, line = super().parseline(line)
        if name and re.match(r"\w+\s*=(?!=)", line):  # such as `n = 3`
            return None, None, line
        return name and self.aliases.get(name, name), argument, line

    def onecmd(self, line: str) -> bool:
        try:
            return bool(super().onecmd(line))
        except KeyboardInterrupt:
            if not sys.stdin.isatty():
                raise
            console.say("\nInterrupted.\n" + shown.stack_text(self.debugger))
        except BrokenPipeError:
            raise
        except Exception as error:  # the user's own expressions can raise anything
            self._blundered = True
            sys.stdout.flush()
            console.complain(str(error) if isinstance(error, RefliteError) else f"{type(error).__name__}: {error}")
        return False

    def default(self, line: str) -> None:
        if (value := self.scope.execute(line.removeprefix("!").strip())) is not None:
            console.say(shown.value_text(value))

    def do_next(self, argument: str) -> None:
        """n, next [COUNT]: run one node, with all that it calls"""
        self._move(self.debugger.next, _count(argument))

    def do_step(self, argument: str) -> None:
        """s, step [COUNT]: run one node, going into WHILE and IF"""
        self._move(self.debugger.step, _count(argument))

    def do_out(self, argument: str) -> None:
        """r, out: finish the node that called this subgraph"""
        self._move(self.debugger.out)

    def do_continue(self, argument: str) -> None:
        """c, continue: run to a breakpoint, an error or the end"""
        self._move(self.debugger.resume)

    def do_back(self, argument: str) -> None:
        """back [COUNT]: undo steps, and the changes made after them"""
        self._move(lambda: self.debugger.back(_count(argument)))

    def do_goto(self, argument: str) -> None:
        """goto [GRAPH:]NODE: go forwards or backwards to a node's first run"""
        self._move(lambda: self.debugger.goto(**self._place(argument)))

    def do_restart(self, argument: str) -> None:
        """restart [CALL]: go to the start of this call, or of an earlier one"""
        if argument:
            for debugger in filter(None, (self.twin, self.debugger)):
                debugger.goto_call(_count(argument))
        self._move(self.debugger.restart)

    def do_call(self, argument: str) -> None:
        """call [NAME] [INPUT=EXPR]: finish this call, and start the next

        call                                        the same signature again
        call decode tokens=[[7]], input_pos=[4]     another, with these inputs
        call decode tokens=t['logits'].argmax(-1)   expressions see the outputs
        call decode past=t['present']               feed back under another name

        Variables keep their values. An input that is left out takes the next
        sample, or the latest output of the same name, or a generated value.
        """
        name, rest = re.fullmatch(r"(?:([^\s=*]+)(?:\s+(?![\s=])|$))?(.*)", argument).groups()  # type: ignore[union-attr]
        if self.debugger.finish().error:
            self._move(self.debugger.finish)
            return
        inputs = self.scope.evaluate(f"(lambda **inputs: inputs)({rest})") or None
        for debugger in filter(None, (self.twin, self.debugger)):
            debugger.call(name, inputs)
        console.say(shown.stop_text(self.debugger))

    def do_calls(self, argument: str) -> None:
        """calls: list the calls so far"""
        console.say(shown.calls_text(self.debugger))

    def do_break(self, argument: str) -> None:
        """b, break [WHERE] [if EXPR]: stop after a node; alone, list the breakpoints

        b 12, b 2:5        node 12 of this subgraph; node 5 of subgraph 2
        b CONV_2D          every node of an op
        b encoder.3        every node of a layer of the source model
        b block_3/*        the nodes that make tensors of such a name
        b nan              a new NaN or infinity
        b saturation 0.05  over 5% of an output at an end of its range (default 1%)
        b diff 0.01        a larger error than that against --beside
        b MUL if outputs[0].max() > 100
        """
        where, condition = (part.strip() for part in [*re.split(r"(?:^|\s)if\s", argument, maxsplit=1), ""][:2])
        if not argument:
            rows = [(number, point.text) for number, point in enumerate(self.debugger.breakpoints, 1)]
            console.say(table(rows, elastic=1) or "There are no breakpoints.")
            return
        keywords = self._breakpoint_keywords(where)
        test = self.scope.condition(condition) if condition else None
        if test and "when" in keywords:
            raise UsageError(f"`{where}` is a condition already. Set two breakpoints, or write one expression.")
        point = self.debugger.break_at(**(keywords | {"when": test} if test else keywords))
        console.say(wrapped(f"Breakpoint {len(self.debugger.breakpoints)} on {point.text}."))

    def do_clear(self, argument: str) -> None:
        """cl, clear [NUMBER]: remove a breakpoint, or all"""
        points = self.debugger.breakpoints
        if argument and _count(argument) > len(points):
            raise UsageError(f"There is no breakpoint {argument}. `b` lists them.")
        del points[slice(_count(argument) - 1, _count(argument)) if argument else slice(None)]

    def do_print(self, argument: str) -> None:
        """p, print [WHAT]: show a tensor by name or number, or an expression"""
        self._show(argument, shown.value_text, real=False)

    def do_real(self, argument: str) -> None:
        """real [TENSOR]: show a tensor dequantized"""
        self._show(argument, shown.value_text, real=True)

    def do_stats(self, argument: str) -> None:
        """stats [WHAT]: show statistics and a histogram"""
        self._show(argument, lambda value: shown.statistics_text(np.asarray(value)), real=False)

    def do_set(self, argument: str) -> None:
        """set [real] TENSOR = EXPR: change a tensor for the nodes still to come"""
        parts = re.fullmatch(r"(real\s+)?(.+?)\s*=\s*(.+)", argument)
        if not parts:
            raise UsageError("Write `set TENSOR = EXPR`, such as `set 3 = 0` or `set real 3 = real(3) / 2`.")
        key = self.scope.tensor_key(parts[2])
        self.debugger.write(parts[2] if key is None else key, self.scope.evaluate(parts[3]), real=bool(parts[1]))

    def do_swap(self, argument: str) -> None:
        """swap NODE [FUNCTION]: change a node's kernel; alone, to the plain CPU one"""
        place, _, function = argument.partition(" ")
        kernel = self.scope.evaluate(function) if function.strip() else None
        self._move(lambda: self.debugger.swap(kernel=kernel, **self._place(place)))

    def do_where(self, argument: str) -> None:
        """w, where: show the node, and those that called its subgraph"""
        console.say(shown.stack_text(self.debugger))

    def do_list(self, argument: str) -> None:
        """l, list [NODE]: list the nodes nearby"""
        console.say(shown.listing(self.debugger, self._local_node(argument) if argument else None))

    def do_info(self, argument: str) -> None:
        """i, info [NODE]: show a node's options, inputs and outputs"""
        node = self._local_node(argument) if argument else self.debugger.node
        console.say(shown.stop_text(self.debugger) if node is None else shown.node_details(self.debugger, node))

    def do_help(self, argument: str) -> None:
        """h, help [COMMAND]: show this, or more on one command"""
        commands = {name[3:]: inspect.getdoc(f) or "" for name, f in vars(Prompt).items() if name.startswith("do_")}
        if argument and self.aliases.get(argument, argument) not in commands:
            raise UsageError(f"There is no command {argument!r}. `help` lists them.")
        rows = [text.split("\n")[0].split(": ", 1) for text in commands.values()]
        overview = f"{table(rows)}\n\n{wrapped(' '.join((inspect.getdoc(Scope) or '').split()))}"
        console.say(commands[self.aliases.get(argument, argument)] if argument else overview)

    def do_quit(self, argument: str) -> bool:
        """q, quit: leave"""
        return True

    def completenames(self, text: str, *ignored: Any) -> list[str]:
        return [name for name in super().completenames(text) if name] or self.scope.completions(text)

    def completedefault(self, *arguments: Any) -> list[str]:
        text, line = arguments[:2]
        words = [name for name in self.debugger.names if name.isprintable()]
        if self.parseline(line)[0] == "break":
            words += ["nan", "saturation", "diff", *(node.op for _, _, node in self.debugger.model.all_nodes())]
            words += [
                layer_of(self.debugger.model, number, index) for number, index, _ in self.debugger.model.all_nodes()
            ]
        return sorted({word for word in words if word.startswith(text) and word.isprintable()}) or (
            self.scope.completions(text)
        )

    def _move(self, move: Callable[[], Stop], times: int = 1) -> None:
        for _ in range(times):
            if move().kind != "step":
                break
        self._met_error |= self.debugger.stop.kind == "error"
        console.say(shown.stop_text(self.debugger))
        if self.twin and self.debugger.stop.step:
            pair, error = self.debugger.pair_with(self.twin), self.twin.stop.error
            missing = f"it fails at node {error.index}: {error.reason}" if error else "it takes another path"
            gap = missing if pair is None else f"differs: {pair.gap}" if pair.gap.error else "identical"
            console.say(wrapped(f"On {self.twin.target}: {gap}.", "  ", "    "))

    def _show(self, argument: str, render: Callable[[Any], str], real: bool) -> None:
        key = self.scope.tensor_key(argument)
        if key is None and argument:
            console.say(render(self.scope.evaluate(argument)))
            return
        for tensor in self.scope.tensors_in_hand() if key is None else [key]:
            value = self.debugger.read(tensor, real=real)
            console.say(f"{shown.tensor_heading(self.debugger, tensor)}\n{render(value)}")

    def _place(self, text: str) -> dict[str, int]:
        if not (place := _PLACE.fullmatch(text)):
            raise UsageError(f"{text!r} is not a node. Give its number, such as 12, or SUBGRAPH:NODE, such as 2:5.")
        return {"subgraph": int(place[1] or self.debugger.frames[-1].plan.number), "node": int(place[2])}

    def _local_node(self, text: str) -> int:
        place, here = self._place(text), self.debugger.frames[-1].plan.number
        if place["subgraph"] != here:
            raise UsageError(f"This shows the nodes of subgraph {here}. `goto {text}` leads to the other.")
        node_at(self.debugger.model, here, place["node"])
        return place["node"]

    def _breakpoint_keywords(self, where: str) -> dict[str, Any]:
        word, _, rest = where.partition(" ")
        if not where or _PLACE.fullmatch(where):
            return dict(self._place(where)) if where else {}
        if word in ("nan", "inf", "saturation"):
            return {"when": word.replace("inf", "nan"), **({"share": float(rest)} if rest else {})}
        if word == "diff":
            is_coarse = any(d and d.target.precision in ("fp16", "mixed") for d in (self.debugger, self.twin))
            return {"when": self.scope.difference(float(rest or node_bound(coarse=is_coarse)))}
        ops = {node.op.upper() for _, _, node in self.debugger.model.all_nodes()}
        is_op = where in ops or (where not in self.debugger.names and (where.upper() in ops or where.isupper()))
        is_layer = where not in self.debugger.names and nodes_in_layer(self.debugger.model, where)
        if is_layer and where.upper() not in ops:
            return {"layer": where}
        if not is_op and re.fullmatch(r"\w+(\.+\w+)+", where) and where not in self.debugger.names:
            return {"layer": where}  # so that the error suggests layers
        return {"op": where} if is_op else {"tensor": where.strip("'\"")}


def _count(text: str) -> int:
    if not re.fullmatch(r"[1-9][0-9]{0,11}|", text):
        raise UsageError(f"{text!r} is not a number of 1 or more. To run Python that starts like this, put ! first.")
    return int(text or 1)


def _script() -> Iterator[str]:
    """A line at a time, so that another program can converse; but UTF-16 cannot be split before it is decoded."""
    if sys.stdin is None:
        return
    first = sys.stdin.buffer.readline()
    for chunk in [first + sys.stdin.buffer.read()] if b"\0" in first else chain([first], sys.stdin.buffer):
        yield from (line.strip() for line in decode_text(chunk).split("\n"))

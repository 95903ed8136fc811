"""Find the weights that a model passes to its functions, and pass prepared weights in their place."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

import tvm
from tvm import relax
from tvm.ir import Call, Expr, GlobalVar, Var

from tunespace.api import Preparation
from tunespace.graph.relax_modules.bindings import operator_of, relax_functions
from tunespace.kit import ir, ops
from tunespace.measure.preparing import prepare

_FETCH = "tunespace_weights"  # the function of `support.c` that returns all of a library's weights


@dataclass(frozen=True)
class Operands:
    """How the inputs of a function change for its kernels' sake."""

    inputs: int = 0
    """How many inputs the function had."""
    replacing: Sequence[Preparation] = ()
    """The prepared tensors that take the place of a plain one, which none of the function's kernels reads."""
    added: Sequence[Preparation] = ()
    """The prepared tensors that follow the last input, because some kernel needs what lies in their place."""

    @staticmethod
    def of(inputs: int, kernels: Sequence[Sequence[Preparation]]) -> "Operands":
        """The change that serves all of a function's kernels, given the preparations of each."""
        distinct = {identity_of(each): each for preparations in kernels for each in preparations}.values()
        always = set.intersection(*({each.position for each in preparations} for preparations in kernels))
        replacing = list({each.position: each for each in distinct if each.position in always}.values())
        return Operands(inputs, replacing, [each for each in distinct if each not in replacing])


def identity_of(preparation: Preparation) -> Hashable:
    """A key that two preparations of one function share if they give the same tensor for the same parameter."""
    return preparation.position, preparation.sources, preparation.digest


def weight_numbers(mod: tvm.IRModule) -> dict[Var, int]:
    """The variables of a model's program that hold weights, each with the number of its weight."""
    bindings = ir.find_all(list(relax_functions(mod).values()), relax.VarBinding)
    fetched = {binding.var for binding in bindings if _is_fetch(binding.value)}
    items = (binding for binding in bindings if isinstance(binding.value, relax.TupleGetItem))
    return {item.var: item.value.index for item in items if item.value.tuple_value in fetched}


def with_prepared_weights(
    mod: tvm.IRModule, weights: Sequence[ops.Value], changes: Mapping[GlobalVar, Operands]
) -> tuple[tvm.IRModule, list[ops.Value]]:
    """Return the model with the changed calls, and the weights that it then asks for, in order."""
    held = {variable: weights[number] for variable, number in weight_numbers(mod).items()}
    prepared = dict[Hashable, ops.Value]()  # for the whole module, whereas each function has its own variables
    made, builder = dict[Hashable, Var](), relax.BlockBuilder()
    # A global variable holds its function's type, which has changed. The old ones still serve the model's other builds.
    renewed = {name: builder.add_func(mod[name], name.name_hint) for name in changes}

    def variable_for(preparation: Preparation, inputs: Sequence[Expr]) -> Var:
        sources = tuple(held[inputs[position]] for position in preparation.sources)
        if (key := (preparation.digest, sources)) not in made:
            made[key] = relax.Var("prepared", relax.TensorType(preparation.shape, preparation.dtype))
            weight = _prepared_weight(preparation, sources, held[inputs[preparation.position]])
            held[made[key]] = prepared.setdefault(key, weight)
        return made[key]

    def changed(binding: relax.Binding) -> relax.Binding:
        call = binding.value
        if not operator_of(call).startswith("call_tir") or call.args[0] not in changes:
            return binding
        plain, operands = list(call.args[1].fields), changes[call.args[0]]
        inputs = [*plain, *(variable_for(each, plain) for each in operands.added)]
        for each in operands.replacing:
            inputs[each.position] = variable_for(each, plain)
        arguments = [renewed[call.args[0]], relax.Tuple(inputs), *call.args[2:]]
        return relax.VarBinding(binding.var, Call(call.op, arguments, call.attrs, call.ty_args, ret_ty=call.ty))

    callers, rests, fetches = relax_functions(mod), dict[GlobalVar, list[relax.Binding]](), dict[GlobalVar, Call]()
    for name, func in callers.items():
        (block,) = func.body.blocks
        (fetches[name],) = (binding.value for binding in block.bindings if _is_fetch(binding.value))
        made.clear()
        rests[name] = [changed(each) for each in block.bindings if each.var not in held and not _is_fetch(each.value)]
    used = {
        name: [
            variable
            for variable in dict.fromkeys(ir.find_all([rest, callers[name].body.body], Var))
            if variable in held
        ]
        for name, rest in rests.items()
    }
    numbers = {weight: n for n, weight in enumerate(dict.fromkeys(held[x] for own in used.values() for x in own))}
    types = relax.TupleType([relax.TensorType(weight.shape, weight.dtype) for weight in numbers])
    functions = {renewed.get(name, name): func for name, func in mod.functions_items()}
    for name, func in callers.items():
        everything, fetch = relax.Var("weights", types), fetches[name]
        first = [relax.VarBinding(everything, Call(fetch.op, fetch.args, ty_args=[types], ret_ty=types))]
        first += [relax.VarBinding(each, relax.TupleGetItem(everything, numbers[held[each]])) for each in used[name]]
        body = relax.SeqExpr([relax.BindingBlock([*first, *rests[name]])], func.body.body)
        functions[name] = relax.Function(func.params, body, func.ret_ty, func.is_pure, func.attrs)
    return tvm.IRModule(functions, mod.attrs, mod.global_infos), list(numbers)


def _is_fetch(value: Expr) -> bool:
    return isinstance(value, Call) and isinstance(value.op, relax.ExternFunc) and value.op.global_symbol == _FETCH


def _prepared_weight(preparation: Preparation, sources: Sequence[ops.Value], replaced: ops.Value) -> ops.Value:
    def read() -> ops.Array:
        return prepare(preparation, [ops.contents_of(source) for source in sources])

    name = f"{replaced.attributes['name'] or 'constant'}.prepared"
    return replace(ops.weight(name, preparation.shape, preparation.dtype, read), origins=replaced.origins)

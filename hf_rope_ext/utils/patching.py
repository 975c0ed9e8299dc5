"""Wrapping functions of other libraries, after checking that their signatures are compatible."""

import functools
import importlib.metadata
import inspect
import sys
import threading
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import wrapt


class Call:
    """An intercepted call. Calling it runs the original function; keyword arguments override the intercepted ones."""

    def __init__(
        self, original: Callable[..., Any], positional: list[str], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self.original, self.positional, self.args, self.kwargs = original, positional, args, kwargs

    @property
    def named(self) -> dict[str, Any]:
        return dict(zip(self.positional, self.args, strict=False)) | self.kwargs

    def __call__(self, **overrides: Any) -> Any:
        args = [overrides.pop(name, value) for name, value in zip(self.positional, self.args, strict=False)]
        return self.original(*args, *self.args[len(args) :], **self.kwargs | overrides)


class Hook(NamedTuple):
    """A wrapper for `target`.

    `handler` receives a `Call`, then the arguments of `target` that it declares. Its positional-only parameters are
    matched by index, and the others by name.
    """

    owner: type | None
    """The class of a method. A function is replaced in every module that has imported it."""
    target: Callable[..., Any]
    handler: Callable[..., Any]


Hooks = Callable[[], Iterable[Hook]]

installed_hooks: list[Hook] = []
is_active = False
_deferred_hooks: list[Hooks] = []
_mismatches: list[str] = []
_attempted_hooks: set[Hooks] = set()
_lock = threading.RLock()


def install_hooks(hooks: Hooks) -> None:
    """Install `hooks` once, all or none. A mismatch is recorded, not raised: upstream rope types are unaffected."""
    with _lock:
        if hooks in _attempted_hooks:
            return
        _attempted_hooks.add(hooks)
        try:
            prepared = [(hook, _find_attribute_name(hook), _wrap_target(hook)) for hook in hooks()]
        except (ImportError, AttributeError, TypeError) as error:
            _mismatches.append(str(error))
            return
        for hook, name, wrapped in prepared:
            installed_hooks.append(hook)
            for owner in [hook.owner] if hook.owner else _find_importers(hook.target, name):
                setattr(owner, name, classmethod(wrapped) if inspect.ismethod(hook.target) else wrapped)


def install_on_import(module: str, hooks: Hooks) -> None:
    wrapt.register_post_import_hook(lambda _: install_hooks(hooks), module)


def install_on_activation(hooks: Hooks) -> None:
    """Defer `hooks` until `activate_hooks`, which runs when a model first uses a plugin rope type."""
    _deferred_hooks.append(hooks)


def activate_hooks(*extra_hooks: Hooks) -> None:
    global is_active
    for hooks in *_deferred_hooks, *extra_hooks:
        install_hooks(hooks)
    check_compatibility()
    is_active = True


def check_compatibility() -> None:
    if _mismatches:
        raise create_mismatch_error("; ".join(_mismatches))


def create_mismatch_error(detail: str) -> RuntimeError:
    loaded = [name for name in ("transformers", "peft", "accelerate", "trl", "torch") if name in sys.modules]
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in loaded)
    return RuntimeError(
        f"hf-rope-ext cannot run its rope types on these libraries ({versions}): {detail}. Upgrade hf-rope-ext, "
        "install the library versions that its README lists, or disable other code that patches them. Models with "
        "upstream rope types are not affected."
    )


def _find_attribute_name(hook: Hook) -> str:
    """Find the target's attribute name by identity, since another library's patch may have any `__name__`."""
    function = getattr(hook.target, "__func__", hook.target)
    for base in hook.owner.__mro__ if hook.owner else ():
        for name, value in vars(base).items():
            if getattr(value, "__func__", value) is function:
                return name
    return str(function.__name__)


def _find_importers(function: Callable[..., Any], name: str) -> list[Any]:
    modules = (module for module in list(sys.modules.values()) if inspect.ismodule(module))
    return [module for module in modules if object.__getattribute__(module, "__dict__").get(name) is function]


def _wrap_target(hook: Hook) -> Callable[..., Any]:
    original, handler = getattr(hook.target, "__func__", hook.target), hook.handler
    target_parameters = inspect.signature(original).parameters
    positional = [
        name for name, parameter in target_parameters.items() if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
    ]
    handler_names = [
        positional[index] if parameter.kind is parameter.POSITIONAL_ONLY and index < len(positional) else parameter.name
        for index, parameter in enumerate(list(inspect.signature(handler).parameters.values())[1:])
    ]
    if missing := [name for name in handler_names if name not in target_parameters]:
        raise TypeError(f"{original.__qualname__} takes no {', '.join(missing)}")
    defaults = {
        name: parameter.default
        for name, parameter in target_parameters.items()
        if parameter.default is not parameter.empty
    }

    # A plain function, unlike wrapt's proxies, can be traced by torch.compile and pickled by name.
    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        call = Call(original, positional, args, kwargs)
        arguments = defaults | call.named
        if not all(name in arguments for name in handler_names):
            return call()  # the original raises its own error for the missing argument
        return handler(call, *[arguments[name] for name in handler_names])

    return wrapper

"""What the form holds, worked out into the run that it describes."""

from dataclasses import dataclass
from typing import Any

from trl_ext.errors import UsageError, check_format_version
from trl_ext.options.rules import group_by_need
from trl_ext.scripts.parsing import Options
from trl_ext.webui.form.defaults import recipe_defaults, with_defaults
from trl_ext.webui.form.launch import Launch
from trl_ext.webui.form.recipes import Recipe, get_recipe
from trl_ext.webui.form.relevance import hidden_options
from trl_ext.webui.form.validation import Errors, build, errors_of, validate

_DRAFT_VERSION = 1


@dataclass(frozen=True)
class Draft:
    """What the browser keeps: a recipe, and the text of each field that was edited."""

    recipe: Recipe
    texts: dict[str, str]

    @classmethod
    def from_page(cls, sent: Any) -> "Draft":
        texts = sent.get("texts") if isinstance(sent, dict) else None
        if not isinstance(texts, dict) or not all(isinstance(text, str) for text in texts.values()):
            raise UsageError("The form has not loaded yet. Open Configure, and try again.")
        check_format_version(sent.get("format_version"), _DRAFT_VERSION, "The form in this browser")
        return cls(get_recipe(str(sent.get("recipe"))), texts)

    def for_page(self) -> dict[str, Any]:
        return {"format_version": _DRAFT_VERSION, "recipe": self.recipe.name, "texts": self.texts}


class Plan:
    """With `reads_files` false, nothing that the draft names is opened.

    Attributes:
        edited: The fields that make a difference, with their values.
        changed: The fewest options that give this run. They are what is exported.
        launch: How many processes run it, and how.
        variants: For each kind of model that this one may be, all that the recipe hands to its dataclasses.
        idle: The options that do not apply, each with what it waits for. Their fields are hidden.
    """

    def __init__(self, draft: Draft, reads_files: bool) -> None:
        self.draft, self.recipe, self.reads_files, self.warnings = draft, draft.recipe, reads_files, list[str]()
        typed, unreadable = self._parse(draft.texts)
        self._defaults = recipe_defaults(self.recipe, typed, reads_files)
        # A field that is hidden keeps its text, so that a switch can be tried both ways; the run does not get it.
        self.idle = hidden_options(self.recipe, with_defaults(next(iter(self._defaults.values())), typed))
        self.errors: Errors = {message: name for name, message in unreadable.items() if name not in self.idle}
        given = {name: value for name, value in typed.items() if name not in self.idle}
        if given != typed:
            self._defaults = recipe_defaults(self.recipe, given, reads_files)
        self.edited = self._without_redundant(given)
        self.variants = {kind: with_defaults(each, self.edited) for kind, each in self._defaults.items()}
        self.changed = self.without_launch(self.edited)
        self._note_parked((self._without_redundant(typed).keys() | unreadable.keys()) & self.idle.keys())
        self.launch = self._launch()
        self.config = self._validate()

    @property
    def chosen(self) -> Options:
        """The options that hold for any kind of model."""
        first, *others = self.variants.values()
        agreed = {name: value for name, value in first.items() if all(each.get(name) == value for each in others)}
        return self.without_launch(agreed)

    @property
    def length_follows_data(self) -> bool:
        """Whether the recipe leaves `max_steps` for the trainer to choose."""
        return "max_steps" not in self.edited and self.chosen.get("max_steps", 0) < 0

    def without_launch(self, options: Options) -> Options:
        return {name: value for name, value in options.items() if self.recipe.fields[name].owner is not Launch}

    def values(self, name: str) -> dict[str, Any]:
        """An option's value, for each kind of model."""
        return {kind: chosen.get(name, self.recipe.fields[name].default) for kind, chosen in self.variants.items()}

    def require_valid(self) -> None:
        if self.errors:
            raise UsageError(" ".join(self.errors))

    def _parse(self, texts: dict[str, str]) -> tuple[Options, dict[str, str]]:
        """The values, and why each of the other texts is none."""
        typed, unreadable = {}, {}
        if unknown := sorted(texts.keys() - self.recipe.fields.keys()):
            self.warnings.append(f"Left out, since this release has no such option: {', '.join(unknown)}.")
        for name, field in self.recipe.fields.items():
            try:
                if name in texts and ((value := field.parse(texts[name])) is not None or field.optional):
                    typed[name] = value
            except UsageError as error:
                unreadable[name] = str(error)
        return typed, unreadable

    def _without_redundant(self, given: Options) -> Options:
        """Options are tried one by one, since even a default may matter: `num_train_epochs` unsets `max_steps`."""

        def outcome(options: Options, defaults: dict[str, Options]) -> list[dict[str, str]]:
            return [self._differences(with_defaults(each, options)) for each in defaults.values()]

        was_set = {name for each in self._defaults.values() for name in self._differences(each)}
        kept = {name: value for name, value in given.items() if value is not None or name in was_set}
        wanted = outcome(kept, self._defaults)
        for name in list(kept):
            fewer = {other: value for other, value in kept.items() if other != name}
            # The second test is the slower one: without this option, the recipe may choose other defaults.
            is_default = outcome(fewer, self._defaults) == wanted
            if is_default and outcome(fewer, recipe_defaults(self.recipe, fewer, self.reads_files)) == wanted:
                kept = fewer
        return kept

    def _differences(self, chosen: Options) -> dict[str, str]:
        shown = ((self.recipe.fields[name], self.recipe.fields[name].show(value)) for name, value in chosen.items())
        # Even at its default, max_steps says that no number of epochs was given.
        return {
            field.name: text for field, text in shown if text != field.show(field.default) or field.name == "max_steps"
        }

    def _note_parked(self, names: set[str]) -> None:
        for needs, waiting in group_by_need({name: self.idle[name] for name in sorted(names)}).items():
            self.warnings.append(f"{waiting}: left out, having no effect without {needs}.")

    def _launch(self) -> Launch:
        try:
            launch: Launch = build(Launch, next(iter(self.variants.values())))
        except UsageError as error:
            self.errors |= errors_of(error)
            return Launch()
        return launch

    def _validate(self) -> Any:
        findings = [validate(self.recipe, chosen, self.launch.num_processes) for chosen in self.variants.values()]
        best = min(findings, key=lambda each: len(each.errors))
        self.errors |= best.errors
        self.warnings += best.warnings
        return best.config

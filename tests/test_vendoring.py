"""Tests that the library part of naive_bayes.py can be vendored without the tools that follow it."""

import ast
import re
import subprocess
import sys

from tests.helpers import ROOT, write_files


def split_module_source():
    """Return the source of naive_bayes.py before and after the start of its tools banner."""
    source = (ROOT / "naive_bayes.py").read_text(encoding="utf-8")
    library_source, tools_source = re.split("(?m)^(?=# ==== The tools)", source)
    return library_source, tools_source


def collect_global_names(source):
    """Execute source, and return the names in its global namespace."""
    namespace = {}
    exec(source, namespace)
    return set(namespace)


def find_nodes(source, node_type):
    return [node for node in ast.walk(ast.parse(source)) if isinstance(node, node_type)]


def find_identifiers(source, context_type=ast.expr_context):
    """Return the variable names that occur in source with context_type, such as ast.Load."""
    return {node.id for node in find_nodes(source, ast.Name) if isinstance(node.ctx, context_type)}


def test_library_without_tools_fits_learns_saves_loads_and_classifies():
    script = """
import sys
sys.path.insert(0, ".")
from vendored import *
assert "main" not in dir()
model = NaiveBayes().fit(["win cash", "a prize", "lunch", "at noon"], ["spam", "spam", "ham", "ham"])
model.save("model.json")
with NaiveBayes.update("model.json") as model:
    model.learn("message-id: <1@a>\\ncheap pills", "spam")
model = NaiveBayes.load("model.json")
print(model.classify("cheap pills").label)
print(model.explain("lunch").label)
print(len(model.prune(2).telling()))
"""
    library_source, _ = split_module_source()
    write_files({"vendored.py": library_source})
    output = subprocess.check_output([sys.executable, "-I", "-S", "-c", script])
    assert output.split() == [b"spam", b"ham", b"2"]


def test_library_references_no_private_name_of_tools():
    library_source, tools_source = split_module_source()
    library_names = collect_global_names(library_source)
    tool_names = collect_global_names(library_source + tools_source) - library_names
    private_tool_names = {name for name in tool_names if name.startswith("_")}
    assert not find_identifiers(library_source) & private_tool_names


def test_tools_use_private_library_names_only_from_shared_sections():
    library_source, tools_source = split_module_source()
    shared_source = "".join(re.findall(r"(?s)# ---- [29]\. .*?(?=# ---- )", library_source))
    shared_variables = find_identifiers(shared_source, ast.Store)
    shared_definitions = set(re.findall(r"(?:def|class) (\w+)", shared_source))
    referenced_names = find_identifiers(tools_source, ast.Load) & collect_global_names(library_source)
    referenced_private_names = {name for name in referenced_names if re.match("_[A-Za-z]", name)}
    assert referenced_private_names <= shared_variables | shared_definitions


def test_tools_access_no_private_model_attribute(tiny_model):
    _, tools_source = split_module_source()
    private_attributes = {name for name in dir(tiny_model) if re.match("_[a-z]", name)}
    attribute_nodes = find_nodes(tools_source, ast.Attribute)
    accessed_attributes = {node.attr for node in attribute_nodes if ast.unparse(node.value) != "self"}
    assert private_attributes
    assert not private_attributes & accessed_attributes

# Each library depends on exactly those that it imports; tests/test_package.py checks that.
# Third-party packages come from PYTHONPATH; setup.cfg lists them.

load("@rules_python//python:py_binary.bzl", "py_binary")
load("@rules_python//python:py_library.bzl", "py_library")
load("@rules_python//python:py_test.bzl", "py_test")

package(default_visibility = ["//visibility:public"])

py_library(
    name = "core",
    srcs = glob(["tfflow/core/**/*.py"]) + ["tfflow/__init__.py"],
)

py_library(
    name = "migrations",
    srcs = ["tfflow/migrations.py"],
    deps = [":core"],
)

py_library(
    name = "io",
    srcs = glob(["tfflow/io/**/*.py"]),
    deps = [":core"],
)

py_library(
    name = "runtime",
    srcs = glob(["tfflow/runtime/**/*.py"]),
    deps = [":core", ":io"],
)

py_library(
    name = "ops",
    srcs = glob(["tfflow/ops/**/*.py"]),
    deps = [":runtime"],
)

py_library(
    name = "datasets",
    srcs = glob(["tfflow/datasets/**/*.py"]),
    deps = [":core", ":io", ":ops", ":runtime"],
)

py_library(
    name = "data_prep",
    srcs = glob(["data_prep/**/*.py"]),
    deps = [":core", ":datasets", ":io", ":runtime"],
)

py_library(
    name = "evaluation",
    srcs = glob(["tfflow/evaluation/**/*.py"]),
    deps = [":core", ":datasets", ":io", ":runtime"],
)

py_library(
    name = "models",
    srcs = glob(["tfflow/models/**/*.py"]),
    data = glob(["tfflow/weights/**"]),
    deps = [":core", ":io", ":migrations", ":ops", ":runtime"],
)

py_library(
    name = "inference",
    srcs = glob(["tfflow/api/*.py", "tfflow/inference/**/*.py"]) + ["tfflow/layers.py"],
    deps = [":core", ":io", ":models", ":ops", ":runtime"],
)

py_library(
    name = "sequence",
    srcs = glob(["tfflow/sequence/**/*.py"]),
    deps = [":core", ":evaluation", ":inference", ":io", ":migrations", ":models", ":runtime"],
)

py_library(
    name = "applications",
    srcs = glob(["tfflow/applications/**/*.py"]),
    deps = [":core", ":inference", ":io"],
)

py_library(
    name = "export",
    srcs = glob(["tfflow/export/**/*.py"]),
    deps = [":core", ":evaluation", ":io", ":models", ":runtime"],
)

py_library(
    name = "training",
    srcs = glob(["tfflow/training/**/*.py"]),
    deps = [":core", ":datasets", ":evaluation", ":io", ":migrations", ":models", ":ops", ":runtime"],
)

py_library(
    name = "cli",
    srcs = glob(["tfflow/cli/**/*.py"]),
    deps = [":applications", ":core", ":data_prep", ":datasets", ":evaluation", ":export", ":inference", ":io", ":models", ":runtime", ":sequence", ":training"],
)

py_binary(
    name = "main",
    srcs = ["tfflow/__main__.py"],
    main = "tfflow/__main__.py",
    deps = [":cli"],
)

# The fixtures run commands, so every test needs the whole product.
py_library(
    name = "test_support",
    testonly = True,
    srcs = glob(
        ["benchmarks/*.py", "tests/**/*.py"],
        exclude = ["tests/**/test_*.py"],
    ) + ["tfflow/__main__.py"],
    data = glob([
        "*.md",
        "docs/**",
        "examples/**",
        "recipes/*",
        "tests/released/*.tar.xz",
    ]) + [
        "BUILD",
        "LICENSE",
        "setup.cfg",
    ],
    deps = [":cli"],
)

[
    py_test(
        name = path[len("tests/"):-len(".py")].replace("/", "_"),
        size = "large",
        srcs = [
            path,
            "tests/bazel_main.py",
        ],
        args = [path],
        main = "tests/bazel_main.py",
        deps = [":test_support"],
    )
    for path in glob(["tests/**/test_*.py"])
]

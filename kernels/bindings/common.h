// What the files of longstride._native share. Its types are declared in src/longstride/_native.pyi.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <span>

#include "runtime/program.h"
#include "runtime/require.h"

namespace longstride {

namespace nb = nanobind;
using namespace nb::literals;

template <class T>
using Array = nb::ndarray<const T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Tokens = std::vector<int32_t>;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

template <class T>
std::span<const T> span_of(const Array<T>& array) {
  return {array.data(), array.size()};
}
inline std::vector<float> copy_of(const Array<float>& array) {
  return {array.data(), array.data() + array.size()};
}

// The rows of a program's output. Python names a row by number, which is cheaper than slicing an array.
struct Output {
  std::shared_ptr<Program> program;
  Program::Rows rows;

  std::span<const float> operator[](int row) const {
    require(row >= 0 && row < rows.capacity, "a row is outside the output");
    return {rows[row], size_t(rows.width)};
  }
};

void bind_weights(nb::module_& m);
void bind_program(nb::module_& m);
void bind_sampling(nb::module_& m);
void bind_lookup(nb::module_& m);
void bind_pictures(nb::module_& m);

}  // namespace longstride

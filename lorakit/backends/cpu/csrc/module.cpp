// The Python face of the core. `_core.pyi` repeats these signatures for the type checker.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "experts/experts.h"
#include "pass.h"
#include "recurrent/bindings.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace lorakit {
namespace {

using MatrixArray = nb::ndarray<nb::ro, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using LoraArrays = std::tuple<MatrixArray, MatrixArray, Index, float>;
using Floats = std::vector<float>;
using Indices = std::vector<std::int32_t>;
using ReplacementArrays = std::tuple<Indices, MatrixArray, Floats>;
using UpdateTuple =
    std::tuple<Index, std::vector<LoraArrays>, std::optional<ReplacementArrays>, Floats, Floats, Floats>;
using BytesArray = nb::ndarray<const std::uint8_t, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using SchemeTuple = std::tuple<Format, Index, Index, Floats, Indices, HalfType>;
using RowsArray = nb::ndarray<const float, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using NarrowArrays = std::tuple<BytesArray, RowsArray, std::optional<BytesArray>>;
using ViewTuple = std::tuple<std::shared_ptr<Cache>, Index, Index>;
using SpanTuple = std::tuple<Index, Index, Indices, std::vector<std::pair<std::shared_ptr<Adapter>, float>>, bool,
                             Indices, std::optional<ViewTuple>, Indices, bool>;

// NumPy has no bfloat16, so those arrays arrive as their bits.
MatrixSource to_source(const MatrixArray& array) {
  const bool wide = array.dtype() == nb::dtype<float>();
  require(wide || array.dtype() == nb::dtype<std::uint16_t>(), "a matrix must be float32, or bfloat16 as uint16");
  require(array.size() > 0, "a matrix cannot be empty");
  return {array.data(), Index(array.shape(0)), Index(array.shape(1)), wide ? Format::float32 : Format::bfloat16};
}

void make_matrix(Matrix* self, Arena& arena, const std::vector<MatrixArray>& arrays, std::vector<float> bias,
                 std::optional<int> bits) {
  std::vector<MatrixSource> parts;
  for (const MatrixArray& array : arrays) parts.push_back(to_source(array));
  std::optional<Format> rounding;
  if (bits) {
    require(bits == 8 || bits == 12, "weights can be rounded only to 8 or 12 bits");
    rounding = bits == 8 ? Format::int8 : Format::int12;
  }
  new (self) Matrix(arena, parts, std::move(bias), rounding);
}

void add_narrow_rows(const NarrowScheme& scheme, const NarrowArrays& arrays, std::vector<NarrowRow>& rows) {
  const auto& [codes, scales, zeros] = arrays;
  const Index outputs = codes.shape(0);
  const Index groups = scheme.groups();
  const auto has_width = [outputs](const auto& array, Index width) {
    return Index(array.shape(0)) == outputs && Index(array.shape(1)) == width;
  };
  require(has_width(codes, scheme.row_bytes()), "the codes do not match the inputs");
  require(has_width(scales, groups), "the scales do not match the groups");
  require(zeros.has_value() == is_affine(scheme.format), "the affine formats have zero points, and no other has");
  if (zeros) {
    require(has_width(*zeros, groups), "the zero points do not match the groups");
    for (std::uint8_t zero : std::span(zeros->data(), zeros->size()))
      require(zero >> code_bits(scheme.format) == 0, "a zero point is not a code");
  }
  for (Index row = 0; row < outputs; ++row) {
    const std::uint8_t* own_zeros = zeros ? zeros->data() + row * groups : nullptr;
    rows.push_back({codes.data() + row * scheme.row_bytes(), scales.data() + row * groups, own_zeros});
  }
}

Matrix narrow_matrix(Arena& arena, const SchemeTuple& tuple, const std::vector<NarrowArrays>& parts, Floats bias,
                     bool exact) {
  const auto& [format, inputs, group_size, codebook, order, rounded_to] = tuple;
  const NarrowScheme scheme{format, inputs, group_size, codebook, order, rounded_to};
  scheme.check();
  std::vector<NarrowRow> rows;
  for (const NarrowArrays& part : parts) add_narrow_rows(scheme, part, rows);
  return Matrix(arena, scheme, rows, std::move(bias), exact);
}

// A new float32 [count, inputs] array.
nb::ndarray<nb::numpy, float> unpack(const Matrix& matrix, Index first, Index count) {
  require(first >= 0 && count >= 0 && count <= matrix.outputs() - first, "the rows are outside the matrix");
  auto* values = new Floats(count * matrix.inputs());
  const nb::capsule owner(values, [](void* held) noexcept { delete static_cast<Floats*>(held); });
  {
    nb::gil_scoped_release released;
    for (Index row = 0; row < count; ++row) matrix.read_row(first + row, values->data() + row * matrix.inputs());
  }
  return {values->data(), {std::size_t(count), std::size_t(matrix.inputs())}, owner};
}

void make_adapter(Adapter* self, const std::vector<UpdateTuple>& tuples) {
  std::vector<UpdateSource> sites;
  for (const auto& [site, pairs, replacement, gain, shift, norm] : tuples) {
    UpdateSource& source = sites.emplace_back(UpdateSource{site, {}, {}, gain, shift, norm});
    for (const auto& [down, up, first_output, scale] : pairs) {
      source.pairs.push_back({to_source(down), to_source(up), first_output, scale});
    }
    if (replacement) {
      const auto& [indices, rows, bias] = *replacement;
      source.replacement = {indices, to_source(rows), bias};
    }
  }
  nb::gil_scoped_release released;
  new (self) Adapter(sites);
}

void make_pass(Pass* self, std::shared_ptr<Workspace> workspace, std::shared_ptr<Cache> cache,
               std::vector<SpanTuple> tuples, std::shared_ptr<Cache> window_cache) {
  std::vector<Span> spans;
  for (auto& [rows, position, blocks, terms, long_rope, rotary, image, window_blocks, bidirectional] : tuples) {
    Span& span = spans.emplace_back();
    span.rows = rows;
    span.first_position = position;
    span.blocks = std::move(blocks);
    span.window_blocks = std::move(window_blocks);
    span.bidirectional = bidirectional;
    span.long_rope = long_rope;
    span.rotary = std::move(rotary);
    if (image) span.image = {std::get<0>(*image), std::get<1>(*image), std::get<2>(*image)};
    for (auto& [adapter, weight] : terms) span.terms.push_back({std::move(adapter), weight});
  }
  new (self) Pass(std::move(workspace), std::move(cache), std::move(spans), std::move(window_cache));
}

void overwrite(Pass& pass, const Rows& rows, Index first_row, const RowsArray& values) {
  require(Index(values.shape(1)) == rows.width, "the values do not match the rows");
  pass.overwrite(rows, first_row, values.shape(0), values.data(), std::make_shared<RowsArray>(values));
}

// The norm's weight and the shift that an adapter has at a site. Either may be empty.
std::pair<Floats, Floats> vectors_at(const Adapter& adapter, Index site) {
  const Update* update = adapter.find(site);
  return update ? std::pair(update->norm, update->shift) : std::pair<Floats, Floats>();
}

// Gives what `queue` returns, once all that it has queued is computed.
nb::object compute(Pass& pass, const nb::callable& queue) {
  nb::object result;
  std::unique_ptr<nb::gil_scoped_release> released;
  pass.compute([&] {
    result = queue();
    released = std::make_unique<nb::gil_scoped_release>();
  });
  released.reset();
  return result;
}

// A view and not a copy. Its buffer is not lent again while the view lives.
nb::ndarray<nb::numpy, float> read_rows(Pass& pass, const Rows& rows) {
  if (pass.has_work()) {
    const nb::gil_scoped_release released;
    pass.compute([] {});
  }
  const nb::capsule owner(new std::shared_ptr<Memory>(rows.buffer),
                          [](void* held) noexcept { delete static_cast<std::shared_ptr<Memory>*>(held); });
  return {rows.data(), {std::size_t(rows.count), std::size_t(rows.width)}, owner, {rows.stride, 1}};
}

}  // namespace
}  // namespace lorakit

NB_MODULE(_core, module) {
  using namespace lorakit;
  // An engine that is still open at exit is no leak worth a page of warnings.
  nb::set_leak_warnings(false);
  module.attr("BLOCK_TOKENS") = kBlockTokens;
  module.def("available_levels", &available_levels);
  module.def("emulated_levels", &emulated_levels);
  module.attr("HAS_FAST_INTEGERS") = kHasFastIntegers;

  nb::enum_<CacheFormat>(module, "CacheFormat")
      .value("float32", CacheFormat::float32)
      .value("int16", CacheFormat::int16);
  nb::enum_<Activation>(module, "Activation")
      .value("silu", Activation::silu)
      .value("gelu_tanh", Activation::gelu_tanh)
      .value("sigmoid", Activation::sigmoid)
      .value("quick_gelu", Activation::quick_gelu);
  nb::enum_<Format>(module, "NarrowFormat")
      .value("codebook", Format::codebook)
      .value("affine4", Format::affine4)
      .value("affine8", Format::affine8)
      .value("float8", Format::float8);
  nb::enum_<HalfType>(module, "HalfType")
      .value("none", HalfType::none)
      .value("bfloat16", HalfType::bfloat16)
      .value("float16", HalfType::float16);
  nb::class_<Arena>(module, "Arena").def(nb::init<Index>(), "chunk_bytes"_a);
  nb::class_<Matrix>(module, "Matrix")
      .def("__init__", &make_matrix, "arena"_a, "parts"_a.noconvert(), "bias"_a, "bits"_a = nb::none())
      .def_static("narrow", &narrow_matrix, "arena"_a, "scheme"_a, "parts"_a.noconvert(), "bias"_a, "exact"_a)
      .def_static(
          "stack", [](const std::vector<Matrix>& parts) { return Matrix(parts); }, "parts"_a)
      .def_prop_ro("nbytes", &Matrix::bytes)
      .def("unpack", &unpack, "first"_a, "count"_a);
  nb::class_<Adapter>(module, "Adapter")
      .def("__init__", &make_adapter, "sites"_a)
      .def("vectors_at", &vectors_at, "site"_a)
      .def_prop_ro("nbytes", &Adapter::bytes);
  nb::class_<Norm>(module, "Norm").def(nb::init<Floats, float, Floats>(), "weight"_a, "epsilon"_a, "bias"_a = Floats());
  nb::class_<AttentionStyle>(module, "AttentionStyle")
      .def(nb::init<Floats, Floats, Indices, float, float, Index, float, bool, float, Index>(), "frequencies"_a,
           "long_frequencies"_a, "axes"_a, "amplitude"_a, "scale"_a, "window"_a, "cap"_a, "looks_ahead"_a = false,
           "query_growth"_a = 0.0f, "growth_length"_a = 1);
  nb::class_<Sinks>(module, "Sinks").def(nb::init<Floats>(), "scores"_a);
  nb::class_<ExpertsStyle>(module, "ExpertsStyle")
      .def(nb::init<Index, Activation, bool, bool, Floats, Floats, bool, std::optional<std::pair<float, float>>>(),
           "active"_a, "activation"_a, "scores_by_sigmoid"_a, "normalizes"_a, "choice_bias"_a, "scales"_a,
           "is_interleaved"_a, "clamp"_a.none());
  nb::class_<Experts>(module, "Experts")
      .def(nb::init<std::vector<Experts::Pair>, ExpertsStyle>(), "matrices"_a, "style"_a);
  nb::class_<Cache>(module, "Cache")
      .def(nb::init<int, int, int, int, CacheFormat>(), "layers"_a, "heads"_a, "head_size"_a, "blocks"_a, "format"_a)
      .def("discard", &Cache::discard);
  bind_recurrent(module);
  nb::class_<Workspace>(module, "Workspace").def(nb::init<const std::string&, int>(), "level"_a, "threads"_a);
  nb::class_<Rows>(module, "Rows");
  nb::class_<Pass>(module, "Pass")
      .def("__init__", &make_pass, "workspace"_a, "cache"_a.none(), "spans"_a, "window_cache"_a = nb::none())
      .def("blank", &Pass::blank, "width"_a)
      .def("overwrite", &overwrite, "rows"_a, "first_row"_a, "values"_a)
      .def("scale_rows", &Pass::scale_rows, "rows"_a, "factors"_a)
      .def("store", &Pass::store, "rows"_a, "layer"_a)
      .def("cross_attention", &Pass::cross_attention, "rows"_a, "layer"_a, "scale"_a)
      .def("embed", &Pass::embed, "table"_a, "token_ids"_a, "site"_a)
      .def("linear", &Pass::linear, "rows"_a, "matrix"_a, "site"_a)
      .def("add_norm", &Pass::add_norm, "hidden"_a, "update"_a.none(), "scale"_a, "norm"_a, "site"_a)
      .def("normalize", &Pass::normalize, "rows"_a, "norm"_a, "site"_a, "first_head"_a, "heads"_a)
      .def("rescale", &Pass::rescale, "rows"_a, "scale"_a, "cap"_a)
      .def("attention", &Pass::attention, "rows"_a, "layer"_a, "style"_a, "sinks"_a = nb::none())
      .def("shared_attention", &Pass::shared_attention, "queries"_a, "indices"_a, "layer"_a, "style"_a)
      .def("use_state", &use_state, "state"_a, "slots"_a)
      .def("recur", &Pass::recur, "rows"_a, "layer"_a, "recurrence"_a)
      .def("gated_activation", &Pass::gated_activation, "rows"_a, "activation"_a)
      .def("bidirectional_attention", &Pass::bidirectional_attention, "rows"_a, "scale"_a)
      .def("activate", &Pass::activate, "rows"_a, "activation"_a)
      .def("experts", &Pass::experts, "rows"_a, "logits"_a, "experts"_a, "first_site"_a, "shared"_a.none(),
           "shared_gate"_a.none())
      .def("add", &Pass::add, "rows"_a, "other"_a, "scale"_a)
      .def("gate", &Pass::gate, "rows"_a, "gates"_a, "activation"_a)
      .def("columns", &Pass::columns, "rows"_a, "ranges"_a)
      .def("select", &Pass::select, "rows"_a, "indices"_a)
      .def("compute", &compute, "queue"_a)
      .def("read", &read_rows, "rows"_a);
}

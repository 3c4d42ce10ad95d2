#include <fmt/format.h>
#include <fulmen/core/progress_note.h>
#include <fulmen/core/text.h>
#include <fulmen/data/tables/arrow_status.h>
#include <fulmen/data/tables/table_builder.h>
#include <fulmen/data/tables/table_writer.h>
#include <nlohmann/json.hpp>

#include <arrow/api.h>
#include <arrow/io/file.h>
#include <arrow/util/key_value_metadata.h>
#include <arrow/visit_array_inline.h>
#include <cmath>
#include <numeric>
#include <parquet/arrow/reader.h>
#include <parquet/arrow/schema.h>
#include <parquet/arrow/writer.h>

namespace fulmen::detail {
namespace {

namespace fs = std::filesystem;

using OrderedJson = nlohmann::ordered_json;

// Gives `json` the value in an Arrow array. A record has the fields of all the others too, as
// nulls. Those are dropped, except in the outermost records, where a null may be meant.
struct ArrowValue {
  OrderedJson of(const arrow::Array& array, int64_t place, int64_t records) const {
    OrderedJson value;
    const ArrowValue inner{&value, path, place, records};
    if (!array.IsNull(place)) check_arrow(arrow::VisitArrayInline(array, &inner), *path);
    return value;
  }

  template <class Array>
  arrow::Status Visit(
      const Array& array) const {  // NOLINT(readability-identifier-naming): Arrow's.
    using Type = Array::TypeClass;
    if constexpr (std::is_same_v<Type, arrow::StructType>) {
      *json = OrderedJson::object();
      for (int field = 0; field < array.num_fields(); ++field) {
        OrderedJson value = of(*array.field(field), index, depth + 1);
        if (depth == 0 || !value.is_null()) (*json)[array.type()->field(field)->name()] = value;
      }
    } else if constexpr (requires { array.value_slice(index); }) {
      *json = OrderedJson::array();
      for (int64_t item = 0; item < array.value_length(index); ++item)
        json->push_back(of(*array.values(), array.value_offset(index) + item, depth));
      if (Type::type_id == arrow::Type::MAP) return arrow::Status::NotImplemented("maps in a cell");
    } else if constexpr (std::is_same_v<Type, arrow::DictionaryType>) {
      *json = of(*array.dictionary(), array.GetValueIndex(index), depth);
    } else if constexpr (std::is_same_v<Type, arrow::ExtensionType>) {
      *json = of(*array.storage(), index, depth);
    } else if constexpr (arrow::is_base_binary_type<Type>::value ||
                         arrow::is_binary_view_like_type<Type>::value) {
      *json = array.GetView(index);
    } else if constexpr (arrow::is_number_type<Type>::value ||
                         arrow::is_boolean_type<Type>::value) {
      *json = array.Value(index);
    } else {
      ARROW_ASSIGN_OR_RAISE(const auto scalar, array.GetScalar(index));
      *json = scalar->ToString();
    }
    return arrow::Status::OK();
  }

  OrderedJson* json;
  const fs::path* path;
  int64_t index;
  int64_t depth;
};

void set_structures(CellBlock& block, size_t column, const arrow::Array& array,
                    const fs::path& path) {
  for (int64_t row = 0; row < array.length(); ++row) {
    const OrderedJson value = ArrowValue{.path = &path}.of(array, row, 0);
    if (!value.is_null())
      block.set_text(row, column,
                     value.dump(-1, ' ', false, OrderedJson::error_handler_t::replace));
  }
}

void add_leaves(const parquet::arrow::SchemaField& field, std::vector<int>& leaves) {
  if (field.is_leaf()) leaves.push_back(field.column_index);
  for (const auto& child : field.children) add_leaves(child, leaves);
}

// Gives a block the cell of an Arrow array.
struct ArrowCell {
  template <class Array>
  arrow::Status Visit(
      const Array& array) const {  // NOLINT(readability-identifier-naming): Arrow's.
    using Type = Array::TypeClass;
    if (array.IsNull(index)) return arrow::Status::OK();
    if constexpr (std::is_same_v<Type, arrow::DictionaryType>) {
      const ArrowCell value{block, column, row, array.GetValueIndex(index)};
      return arrow::VisitArrayInline(*array.dictionary(), &value);
    } else if constexpr (std::is_same_v<Type, arrow::ExtensionType>) {
      return arrow::VisitArrayInline(*array.storage(), this);
    } else if constexpr (arrow::is_base_binary_type<Type>::value ||
                         arrow::is_binary_view_like_type<Type>::value) {
      block->set_text(row, column, array.GetView(index), /*is_typed=*/true);
    } else if constexpr (arrow::is_number_type<Type>::value &&
                         !std::is_same_v<Type, arrow::HalfFloatType>) {
      const auto number = static_cast<double>(array.Value(index));
      if (block->takes_numbers(column)) {
        block->set_number(row, column, number);
      } else if (!std::isnan(number)) {
        block->set_text(row, column, fmt::format("{}", array.Value(index)));
      }
    } else {
      ARROW_ASSIGN_OR_RAISE(const auto scalar, array.GetScalar(index));
      block->set_text(row, column, scalar->ToString());
    }
    return arrow::Status::OK();
  }

  CellBlock* block;
  size_t column;
  int64_t row;
  int64_t index;
};

class ParquetWriter final : public TableWriter {
 public:
  explicit ParquetWriter(fs::path path) : TableWriter(std::move(path)) {}

  void write(const std::vector<OutputColumn>& columns) override {
    arrow::FieldVector fields;
    arrow::ArrayVector arrays;
    for (const OutputColumn& column : columns) {
      arrays.push_back(
          std::visit([&](const auto& cells) { return array_of(cells); }, column.cells));
      fields.push_back(arrow::field(printable(column.name), arrays.back()->type()));
    }
    const auto schema = arrow::schema(fields);
    if (!writer_) {
      // A row group is held in memory until it is full.
      const int64_t rows = std::max<int64_t>((int64_t{1} << 22U) / std::ssize(columns), 1);
      writer_ = value_of(parquet::arrow::FileWriter::Open(
          *schema, arrow::default_memory_pool(),
          value_of(arrow::io::FileOutputStream::Open(draft().path())),
          parquet::WriterProperties::Builder().max_row_group_length(rows)->build()));
    }
    check(
        writer_->WriteRecordBatch(*arrow::RecordBatch::Make(schema, arrays[0]->length(), arrays)));
  }

 private:
  void finish() override {
    if (writer_) check(writer_->Close());
  }

  void check(const arrow::Status& status) const {
    if (!status.ok()) fail(status.detail() ? status.detail()->ToString() : status.message());
  }
  template <class T>
  T value_of(arrow::Result<T> result) const {
    check(result.status());
    return std::move(result).ValueUnsafe();
  }

  template <class T>
  std::shared_ptr<arrow::Array> array_of(const std::vector<T>& cells) const {
    typename arrow::CTypeTraits<T>::BuilderType builder;
    check(builder.AppendValues(cells));
    return value_of(builder.Finish());
  }
  std::shared_ptr<arrow::Array> array_of(const OutputColumn::Texts& cells) const {
    arrow::StringBuilder builder;
    for (const auto& cell : cells) check(cell ? builder.Append(*cell) : builder.AppendNull());
    return value_of(builder.Finish());
  }

  std::unique_ptr<parquet::arrow::FileWriter> writer_;
};

// pandas notes which columns are its index, and which numbers stand for categories.
std::unordered_map<std::string, ColumnKind> kinds_from_pandas(
    const parquet::FileMetaData& metadata) {
  const auto& entries = metadata.key_value_metadata();
  nlohmann::json note = nlohmann::json::parse(entries ? entries->Get("pandas").ValueOr("") : "",
                                              nullptr, /*allow_exceptions=*/false);
  if (!note.is_object()) return {};
  std::unordered_map<std::string, ColumnKind> by_name;
  for (const nlohmann::json& name : note["index_columns"]) {
    if (name.is_string()) by_name.emplace(name.get<std::string>(), ColumnKind::skip);
  }
  for (nlohmann::json& column : note["columns"]) {
    if (column.is_object() && column["pandas_type"] == "categorical" &&
        column["field_name"].is_string())
      by_name.emplace(column["field_name"].get<std::string>(), ColumnKind::category);
  }
  return by_name;
}

}  // namespace

void read_parquet(TableBuilder& builder) {
  const fs::path& path = builder.table().path;
  parquet::arrow::FileReaderBuilder opener;
  check_arrow(opener.OpenFile(path), path);
  parquet::ArrowReaderProperties properties;
  // Otherwise the whole file is read ahead into memory.
  properties.set_pre_buffer(false);
  properties.set_batch_size(int64_t{1} << 13U);
  const auto file = value_of_arrow(opener.properties(properties)->Build(), path);
  const std::vector<parquet::arrow::SchemaField>& fields = file->manifest().schema_fields;
  std::vector<std::string> names;
  names.reserve(fields.size());
  for (const auto& field : fields) names.push_back(field.field->name());
  const auto columns =
      builder.set_header(names, kinds_from_pandas(*file->parquet_reader()->metadata()));
  std::vector<int> leaves;
  for (size_t place = 0; place < fields.size(); ++place) {
    if (!columns[place]) continue;
    if (!fields[place].is_leaf() && !builder.request().keeps_structures) {
      throw InputError(fmt::format(
          "{}: the column {} holds lists or records. {}", path.string(), quoted_cell(names[place]),
          builder.request().advice_if_nested.value_or("Give each value a column, or drop it.")));
    }
    add_leaves(fields[place], leaves);
  }

  std::vector<int> groups(file->num_row_groups());
  std::iota(groups.begin(), groups.end(), 0);
  ProgressNote progress("Reading " + path.string(), file->parquet_reader()->metadata()->num_rows());
  const auto batches = value_of_arrow(file->GetRecordBatchReader(groups, leaves), path);
  int64_t lines = 0;
  while (const auto batch = value_of_arrow(batches->Next(), path)) {
    CellBlock block = builder.new_block(batch->num_rows());
    for (int64_t row = 0; row < batch->num_rows(); ++row) block.set_line(row, row + 1);
    for (size_t column = 0; const auto& array : batch->columns()) {
      if (array->num_fields() > 0) {
        set_structures(block, column++, *array, path);
        continue;
      }
      ArrowCell cell{&block, column++, 0, 0};
      for (; cell.row < batch->num_rows(); cell.index = ++cell.row)
        check_arrow(arrow::VisitArrayInline(*array, &cell), path);
    }
    builder.append(block, std::exchange(lines, lines + batch->num_rows()));
    progress.advance(batch->num_rows());
  }
}

std::unique_ptr<TableWriter> parquet_writer(const fs::path& path) {
  return std::make_unique<ParquetWriter>(path);
}

}  // namespace fulmen::detail

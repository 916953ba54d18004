#include "export.h"

#include <array>
#include <optional>
#include <string>

namespace py = pybind11;

namespace shoal::array_binding {
namespace {

// Made once, and never freed.
struct Constants {
  static PyObject* name(const char* text) { return PyUnicode_InternFromString(text); }

  PyObject* dlpack = name("__dlpack__");
  PyObject* exchange_api = name("__dlpack_c_exchange_api__");
  PyObject* keywords = PyTuple_Pack(1, name("max_version"));
  PyObject* version = Py_BuildValue("(ii)", dlpack::major_version, 1);
  // The C entry skips the checks in __dlpack__: Paddle's takes a sparse tensor for a dense one, and
  // torch's drops a pending negation or conjugation.
  struct Question {
    PyObject* method;
    PyObject* bad_answer;
    const char* problem;
  };
  std::array<Question, 3> questions{{
      {name("is_dense"), Py_False, "is not a dense tensor"},
      {name("is_conj"), Py_True, "is a conjugate view; resolve_conj() it first"},
      {name("is_neg"), Py_True, "is a negative view; resolve_neg() it first"},
  }};
};

const Constants& constants() {
  static const Constants instance;
  return instance;
}

void require_host(dlpack::DeviceType device) {
  using enum dlpack::DeviceType;
  if (device == cpu || device == cuda_host || device == rocm_host) return;
  std::string place = "a device of DLPack type " + std::to_string(static_cast<int>(device));
  std::string group = "its vendor's own collectives";
  if (device == cuda || device == cuda_managed || device == rocm) {
    place = device == rocm ? "an AMD GPU" : "an NVIDIA GPU";
    group = device == rocm ? "your framework's RCCL group" : "your framework's NCCL group";
  } else if (device == one_api) {
    place = "an XPU";  // Paddle gives this type for Kunlun's.
    group = "its vendor's group (paddle.distributed with BKCL on Kunlun, XCCL on Intel)";
  }
  throw Unusable("is on " + place +
                 ", whose memory Shoal cannot address. Copy it to the host, as with x.cpu(), and "
                 "copy the result back; or use " +
                 group + ".");
}

// Explains an export that has left a Python error.
[[noreturn]] void refuse(py::handle array) {
  const py::error_already_set error;
  if (!error.matches(PyExc_Exception)) throw py::error_already_set(error);
  if (!py::hasattr(array, "__dlpack__")) {
    throw Unusable(std::string("is a ") + Py_TYPE(array.ptr())->tp_name +
                   ", not a DLPack array such as NumPy's or Paddle's");
  }
  std::string advice;
  try {
    const py::int_ device(py::tuple(array.attr("__dlpack_device__")())[0]);
    require_host(static_cast<dlpack::DeviceType>(device.cast<int>()));
  } catch (const py::error_already_set&) {
    advice = "\nIf it is on a device, copy it to the host, or use its vendor's own collectives.";
  }
  const std::string reason = py::str(error.value());
  throw Unusable("cannot be exported through DLPack: " + reason + advice);
}

template <class Managed>
Export adopt(Managed* managed) {
  const auto release = [](void* pointer) {
    auto* owned = static_cast<Managed*>(pointer);
    if (owned->deleter != nullptr) owned->deleter(owned);
  };
  Export adopted{{managed, release}, &managed->tensor};
  if constexpr (std::is_same_v<Managed, dlpack::Versioned>) {
    if (managed->version.major != dlpack::major_version) {
      throw Unusable("has version " + std::to_string(managed->version.major) + " of DLPack, not 1");
    }
    // Writes to a copy would be lost.
    adopted.is_writable = (managed->flags & (Managed::read_only | Managed::copied)) == 0;
  }
  require_host(adopted.tensor->device_type);
  return adopted;
}

// torch and Paddle write __dlpack__ in Python, where it takes longer than a small collective.
std::optional<Export> through_c(py::handle array) {
  PyTypeObject* type = Py_TYPE(array.ptr());
  PyObject* table = _PyType_Lookup(type, constants().exchange_api);
  if (table == nullptr || PyCapsule_IsValid(table, "dlpack_exchange_api") == 0) return std::nullopt;
  const auto* api =
      static_cast<const dlpack::ExchangeApi*>(PyCapsule_GetPointer(table, "dlpack_exchange_api"));
  if (api->version.major != dlpack::major_version) return std::nullopt;

  for (const auto& [method, bad_answer, problem] : constants().questions) {
    if (_PyType_Lookup(type, method) == nullptr) continue;
    const auto answer =
        py::reinterpret_steal<py::object>(PyObject_CallMethodNoArgs(array.ptr(), method));
    if (!answer) refuse(array);
    if (answer.ptr() == bad_answer) throw Unusable(problem);
  }
  dlpack::Versioned* managed = nullptr;
  if (api->export_array(array.ptr(), &managed) != 0) refuse(array);
  return adopt(managed);
}

// Before version 1, DLPack could not say so. JAX's arrays, for one, say it as buffers.
bool has_read_only_buffer(py::handle array) {
  Py_buffer view;
  if (PyObject_GetBuffer(array.ptr(), &view, PyBUF_STRIDES) != 0) {
    PyErr_Clear();
    return false;
  }
  const bool is_read_only = view.readonly != 0;
  PyBuffer_Release(&view);
  return is_read_only;
}

// Null if the capsule has another name. The new name tells it that we now own its contents.
template <class Managed>
Managed* take(const py::object& capsule, const char* name, const char* new_name) {
  if (PyCapsule_IsValid(capsule.ptr(), name) == 0) return nullptr;
  void* managed = PyCapsule_GetPointer(capsule.ptr(), name);
  PyCapsule_SetName(capsule.ptr(), new_name);
  return static_cast<Managed*>(managed);
}

Export through_python(py::handle array) {
  const Constants& with = constants();
  std::array arguments{array.ptr(), with.version};
  PyObject* result = PyObject_VectorcallMethod(with.dlpack, arguments.data(), 1, with.keywords);
  if (result == nullptr && PyErr_ExceptionMatches(PyExc_TypeError) != 0) {
    PyErr_Clear();  // A producer from before version 1 takes no max_version.
    result = PyObject_CallMethodNoArgs(array.ptr(), with.dlpack);
  }
  if (result == nullptr) refuse(array);

  const auto capsule = py::reinterpret_steal<py::object>(result);
  if (auto* managed =
          take<dlpack::Versioned>(capsule, "dltensor_versioned", "used_dltensor_versioned")) {
    return adopt(managed);
  }
  auto* managed = take<dlpack::Unversioned>(capsule, "dltensor", "used_dltensor");
  if (managed == nullptr) throw Unusable("has a __dlpack__ that returns no unused DLPack capsule");
  Export adopted = adopt(managed);
  adopted.is_writable = !has_read_only_buffer(array);
  return adopted;
}

}  // namespace

Export export_of(py::handle array) {
  if (auto exported = through_c(array)) return std::move(*exported);
  return through_python(array);
}

}  // namespace shoal::array_binding

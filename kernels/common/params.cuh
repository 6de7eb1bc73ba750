// With these, each compile asserts that the host packs a kernel's parameters as the kernel reads them.
#pragma once
#include "common/types.cuh"

namespace metrale {

template <class Params> Params params_of(void (*kernel)(Params));

enum class FieldKind { INTEGER, FLOAT, POINTER };
template <class Field> constexpr FieldKind kind_of = FieldKind::INTEGER;
template <class Field> constexpr FieldKind kind_of<const Field> = kind_of<Field>;
template <class Field, int COUNT> constexpr FieldKind kind_of<Field[COUNT]> = kind_of<Field>;
template <class Target> constexpr FieldKind kind_of<Target*> = FieldKind::POINTER;
template <> constexpr FieldKind kind_of<float> = FieldKind::FLOAT;

// NVRTC has no header with offsetof, which it would define with __INTADDR__.
#define ASSERT_FIELD(Params, field, offset, bytes, kind)                                                   \
  static_assert(__INTADDR__(&static_cast<Params*>(nullptr)->field) == offset &&                            \
                    sizeof(Params::field) == bytes && kind_of<decltype(Params::field)> == FieldKind::kind, \
                "the host packs " #field " as " #bytes " bytes of " #kind " at " #offset)

}  // namespace metrale

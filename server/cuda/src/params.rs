//! A kernel's one argument. The driver checks nothing, so a single Rust declaration gives both the C
//! struct and the bytes. Every member is made of 64-bit words, which leaves no padding to get wrong.

/// Memory whose address is known only when a call runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Base {
    Input(usize),
    Arena,
    State,
    /// The address of each page in a decoder's step, which is its last input.
    Pages,
    /// Where kernels report a request's bad value.
    Fault,
    /// No address, but a number that is drawn afresh for each launch.
    Seed,
}

/// A pointer, or null by default.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Address {
    /// With none, the offset is the whole address.
    pub(crate) base: Option<Base>,
    pub(crate) offset: u64,
}

impl Address {
    pub(crate) fn new(base: Base, offset: usize) -> Self {
        let (base, offset) = (Some(base), offset as u64);
        Self { base, offset }
    }

    /// The bytes that it is aligned to, up to the 256 that every base has.
    pub(crate) fn alignment(self) -> usize {
        1 << self.offset.trailing_zeros().min(8)
    }

    pub(crate) fn after(self, bytes: usize) -> Self {
        let offset = self.offset + bytes as u64;
        Self { offset, ..self }
    }
}

/// An argument that lacks only its bases.
#[derive(Default)]
pub(crate) struct Words {
    values: Vec<u64>,
    /// The position of each word that a base is to be added to.
    bases: Vec<(usize, Base)>,
}

impl Words {
    pub(crate) fn of(params: &impl Field) -> Self {
        let mut words = Self::default();
        params.write(&mut words);
        words
    }

    pub(crate) fn len(&self) -> usize {
        self.values.len()
    }

    pub(crate) fn uses(&self, base: Base) -> bool {
        self.bases.iter().any(|&(_, used)| used == base)
    }

    pub(crate) fn resolve(&self, address: impl Fn(Base) -> u64, into: &mut Vec<u64>) {
        into.clone_from(&self.values);
        for &(position, base) in &self.bases {
            into[position] = into[position].wrapping_add(address(base));
        }
    }
}

pub(crate) trait Field {
    /// A C declaration of `name` with this type.
    fn declare(name: &str) -> String;

    fn write(&self, words: &mut Words);
}

macro_rules! numbers {
    ($($ty:ty: $c_type:literal),*) => {$(
        impl Field for $ty {
            fn declare(name: &str) -> String {
                format!("{} {name};", $c_type)
            }

            fn write(&self, words: &mut Words) {
                words.values.push(*self as u64);
            }
        }
    )*};
}

numbers!(usize: "i64", i32: "i64", bool: "i64", u64: "u64");

impl Field for Address {
    fn declare(name: &str) -> String {
        format!("char* {name};")
    }

    fn write(&self, words: &mut Words) {
        words
            .bases
            .extend(self.base.map(|base| (words.values.len(), base)));
        words.values.push(self.offset);
    }
}

/// Its length goes into the source through `Template::list`.
impl<T: Field + Default> Field for Vec<T> {
    fn declare(name: &str) -> String {
        T::declare(&format!("{name}[{name}_length]"))
    }

    fn write(&self, words: &mut Words) {
        if self.is_empty() {
            T::default().write(words);
        }
        self.iter().for_each(|item| item.write(words));
    }
}

/// A size that a kernel divides by, for dividends below 2^63.
#[derive(Clone, Copy, Default)]
pub(crate) struct Divisor(pub(crate) usize);

impl Divisor {
    /// Granlund and Montgomery's: `n / size` is `(high_half(n * magic) + n) >> shift`.
    fn magic_and_shift(self) -> [u64; 2] {
        let size = self.0.max(1) as u128;
        let shift = size.next_power_of_two().ilog2();
        [
            ((((1 << shift) - size) << 64) / size + 1) as u64,
            shift.into(),
        ]
    }
}

impl Field for Divisor {
    fn declare(name: &str) -> String {
        format!("Divisor {name};")
    }

    fn write(&self, words: &mut Words) {
        words.values.push(self.0 as u64);
        words.values.extend(self.magic_and_shift());
    }
}

/// The means for a kernel to refuse a request's value.
#[derive(Clone, Copy)]
pub(crate) struct Alarm {
    /// The step's position in its plan. `None` for a kernel that will not use it.
    pub(crate) step: Option<usize>,
}

impl Field for Alarm {
    fn declare(name: &str) -> String {
        format!("Alarm {name};")
    }

    fn write(&self, words: &mut Words) {
        let fault = self.step.map(|_| Address::new(Base::Fault, 0));
        fault.unwrap_or_default().write(words);
        self.step.map_or(0, |step| step + 1).write(words);
    }
}

/// Declares a struct that is a [`Field`].
macro_rules! params {
    ($(#[$meta:meta])* $visibility:vis struct $name:ident {
        $($(#[$field_meta:meta])* $field_visibility:vis $field:ident: $ty:ty,)*
    }) => {
        $(#[$meta])*
        $visibility struct $name {
            $($(#[$field_meta])* $field_visibility $field: $ty,)*
        }

        impl $crate::params::Field for $name {
            fn declare(name: &str) -> String {
                let members = [$(<$ty as $crate::params::Field>::declare(stringify!($field))),*];
                format!("struct {{\n{}\n}} {name};", members.join("\n"))
            }

            fn write(&self, words: &mut $crate::params::Words) {
                $($crate::params::Field::write(&self.$field, words);)*
            }
        }
    };
}

pub(crate) use params;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_divisor_divides_exactly_up_to_the_largest_position() {
        let edges = |bits: std::ops::Range<u32>| {
            bits.flat_map(|bit| [-1, 0, 1].map(|by| (1u64 << bit).wrapping_add_signed(by)))
        };
        for size in (1..200).chain(edges(1..63)) {
            let [magic, shift] = Divisor(size as usize).magic_and_shift();
            for n in edges(0..63).chain([size - 1, size, i64::MAX as u64]) {
                let high = ((u128::from(n) * u128::from(magic)) >> 64) as u64;
                assert_eq!((high + n) >> shift, n / size, "{n} by {size}");
            }
        }
    }

    #[test]
    fn the_declaration_and_the_words_are_in_one_order() {
        params! {
            struct Example {
                shift: i32,
                rows: Vec<Address>,
            }
        }
        assert_eq!(
            Example::declare("p"),
            "struct {\ni64 shift;\nchar* rows[rows_length];\n} p;"
        );

        let rows = vec![Address::default(), Address::new(Base::Arena, 64)];
        let mut resolved = Vec::new();
        Words::of(&Example { shift: -1, rows }).resolve(|_| 1000, &mut resolved);
        assert_eq!(resolved, [u64::MAX, 0, 1064]);
    }
}

//! Pickles small values of the built-in types. For those, setting up Python's own pickler takes
//! longer than a message needs to reach another process. The opcodes are documented in `pickletools`.

use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};

/// The first protocol with out-of-band buffers.
pub const PROTOCOL: u8 = 5;
/// A value whose opcodes would be longer or deeper than this is left to Python.
pub const LONGEST: usize = 4 << 10;
const DEEPEST: u32 = 16;

pub mod opcode {
    pub const PROTO: u8 = 0x80;
    pub const STOP: u8 = b'.';
    pub const MARK: u8 = b'(';
    pub const NONE: u8 = b'N';
    pub const NEWTRUE: u8 = 0x88;
    pub const NEWFALSE: u8 = 0x89;
    pub const BININT: u8 = b'J';
    pub const LONG1: u8 = 0x8a;
    pub const BINFLOAT: u8 = b'G';
    pub const BINUNICODE: u8 = b'X';
    pub const BINBYTES: u8 = b'B';
    pub const BYTEARRAY8: u8 = 0x96;
    pub const TUPLE: u8 = b't';
    pub const LIST: u8 = b'l';
    pub const DICT: u8 = b'd';
}

/// It takes `None`, and exactly `bool`, `int` up to 64 bits, `float`, `str`, `bytes`, `tuple`,
/// `list` and `dict`. It runs no Python code.
pub struct PlainPickler {
    opcodes: Vec<u8>,
    /// The addresses of the lists and dicts so far. One that comes twice would arrive as two.
    seen: Vec<usize>,
}

impl PlainPickler {
    pub fn new() -> Self {
        Self { opcodes: Vec::with_capacity(512), seen: Vec::new() }
    }

    /// A whole pickle, if the value is plain.
    pub fn dumps(&mut self, value: &Bound<'_, PyAny>) -> Option<&[u8]> {
        self.restart(&[opcode::PROTO, PROTOCOL]);
        self.value(value, 0)?;
        self.opcodes.push(opcode::STOP);
        Some(&self.opcodes)
    }

    /// The opcodes that push a value, if it is plain. They can stand inside any pickle.
    #[inline]
    pub fn encode(&mut self, value: &Bound<'_, PyAny>) -> Option<&[u8]> {
        self.restart(&[]);
        self.value(value, 0)?;
        Some(&self.opcodes)
    }

    #[inline(always)]
    fn restart(&mut self, start: &[u8]) {
        self.seen.clear();
        self.opcodes.clear();
        self.opcodes.extend_from_slice(start);
    }

    fn value(&mut self, value: &Bound<'_, PyAny>, depth: u32) -> Option<()> {
        if value.is_exact_instance_of::<PyInt>() {
            let number = value.extract::<i64>().ok()?;
            match i32::try_from(number) {
                Ok(short) => self.write(&[opcode::BININT], &short.to_le_bytes()),
                // Python reads a long number byte by byte, so it pays to leave the top ones out.
                Err(_) if number << 24 >> 24 == number => {
                    self.write(&[opcode::LONG1, 5], &number.to_le_bytes()[..5])
                }
                Err(_) => self.write(&[opcode::LONG1, 8], &number.to_le_bytes()),
            }
        } else if let Ok(text) = value.cast_exact::<PyString>() {
            // Asking for a long text's UTF-8 would leave a copy of it in the string.
            text.len().ok().filter(|&len| len <= LONGEST)?;
            self.counted(opcode::BINUNICODE, text.to_str().ok()?.as_bytes())
        } else if let Ok(number) = value.cast_exact::<PyFloat>() {
            self.write(&[opcode::BINFLOAT], &number.value().to_be_bytes())
        } else if value.is_none() {
            self.write(&[opcode::NONE], &[])
        } else if let Ok(flag) = value.cast_exact::<PyBool>() {
            self.write(&[if flag.is_true() { opcode::NEWTRUE } else { opcode::NEWFALSE }], &[])
        } else if let Ok(bytes) = value.cast_exact::<PyBytes>() {
            self.counted(opcode::BINBYTES, bytes.as_bytes())
        } else if let Ok(tuple) = value.cast_exact::<PyTuple>() {
            self.items(tuple.iter(), opcode::TUPLE, depth)
        } else if let Ok(list) = value.cast_exact::<PyList>() {
            self.note_mutable(value)?;
            self.items(list.iter(), opcode::LIST, depth)
        } else {
            let dict = value.cast_exact::<PyDict>().ok()?;
            self.note_mutable(value)?;
            self.items(dict.iter().flat_map(|(key, value)| [key, value]), opcode::DICT, depth)
        }
    }

    fn note_mutable(&mut self, value: &Bound<'_, PyAny>) -> Option<()> {
        let address = value.as_ptr().addr();
        (self.seen.len() < 64 && !self.seen.contains(&address)).then(|| self.seen.push(address))
    }

    /// Writes the items, and then the opcode that collects them.
    fn items<'py>(
        &mut self,
        mut items: impl Iterator<Item = Bound<'py, PyAny>>,
        collect: u8,
        depth: u32,
    ) -> Option<()> {
        self.write(&[opcode::MARK], &[]).filter(|()| depth < DEEPEST)?;
        items.try_for_each(|item| self.value(&item, depth + 1))?;
        self.write(&[collect], &[])
    }

    #[inline(always)]
    fn counted(&mut self, opcode: u8, bytes: &[u8]) -> Option<()> {
        let [a, b, c, d] = u32::try_from(bytes.len()).ok()?.to_le_bytes();
        self.write(&[opcode, a, b, c, d], bytes)
    }

    #[inline(always)]
    fn write(&mut self, head: &[u8], argument: &[u8]) -> Option<()> {
        (self.opcodes.len() + head.len() + argument.len() <= LONGEST).then(|| {
            self.opcodes.extend_from_slice(head);
            self.opcodes.extend_from_slice(argument);
        })
    }
}

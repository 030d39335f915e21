//! Encodes the few BPF instructions that the tagger uses, so that a build needs no compiler for BPF.

use std::{
    collections::BTreeMap,
    os::fd::{AsRawFd, BorrowedFd},
};

pub type Instruction = [u8; 8];

/// `R0` takes results, `R1` to `R5` arguments, and `R6` to `R9` outlast a call. `Frame` points behind the stack.
#[derive(Clone, Copy)]
pub enum Register {
    R0,
    R1,
    R2,
    R3,
    R4,
    R5,
    R6,
    R7,
    R8,
    R9,
    Frame,
}

#[derive(Clone, Copy)]
pub enum Operand {
    Register(Register),
    Constant(i32),
}

impl From<Register> for Operand {
    fn from(register: Register) -> Self {
        Self::Register(register)
    }
}

impl From<i32> for Operand {
    fn from(constant: i32) -> Self {
        Self::Constant(constant)
    }
}

/// The width of a load or a store.
#[derive(Clone, Copy)]
pub enum Width {
    U32 = 0x00,
    U16 = 0x08,
    U8 = 0x10,
    U64 = 0x18,
}

/// An operation on 64 bits.
#[derive(Clone, Copy)]
pub enum Operation {
    Add = 0x00,
    Subtract = 0x10,
    Multiply = 0x20,
    ShiftRight = 0x70,
    Set = 0xb0,
}

/// A comparison of signed numbers.
#[derive(Clone, Copy)]
pub enum Condition {
    Equal = 0x10,
    NotEqual = 0x50,
    Greater = 0x60,
    AtLeast = 0x70,
}

/// The kernel's functions that the tagger calls.
#[derive(Clone, Copy)]
pub enum Helper {
    MapLookupElem = 1,
    MapUpdateElem = 2,
    SkbStoreBytes = 9,
    SkbLoadBytes = 26,
    GetSocketCookie = 46,
    GetSocketUid = 47,
}

const LOAD: u8 = 0x61;
const STORE_CONSTANT: u8 = 0x62;
const STORE_REGISTER: u8 = 0x63;
const ARITHMETIC: u8 = 0x07;
const JUMP: u8 = 0x05;
const CALL: u8 = 0x85;
const EXIT: u8 = 0x95;
const LOAD_WIDE_CONSTANT: u8 = 0x18;
/// This bit makes an arithmetic or jump instruction take a register in place of a constant.
const FROM_REGISTER: u8 = 0x08;

/// A program being written. Jumps name their targets by labels.
#[derive(Default)]
pub struct Assembler {
    code: Vec<Instruction>,
    labels: BTreeMap<&'static str, usize>,
    jumps: Vec<(usize, &'static str)>,
}

impl Assembler {
    pub fn label(&mut self, name: &'static str) {
        self.labels.insert(name, self.code.len());
    }

    pub fn set(&mut self, target: Register, value: impl Into<Operand>) {
        self.compute(target, Operation::Set, value);
    }

    pub fn compute(&mut self, target: Register, operation: Operation, operand: impl Into<Operand>) {
        self.push_with_operand(ARITHMETIC | operation as u8, target, operand.into());
    }

    /// Points `target` at `offset` bytes from where `base` points.
    pub fn set_address(&mut self, target: Register, base: Register, offset: i16) {
        self.set(target, base);
        self.compute(target, Operation::Add, i32::from(offset));
    }

    pub fn set_map(&mut self, target: Register, map: BorrowedFd) {
        const BPF_PSEUDO_MAP_FD: u8 = 1;
        self.push(LOAD_WIDE_CONSTANT, target, BPF_PSEUDO_MAP_FD, 0, map.as_raw_fd());
        self.code.push([0; 8]);
    }

    pub fn load(&mut self, width: Width, target: Register, base: Register, offset: i16) {
        self.push(LOAD | width as u8, target, base as u8, offset, 0);
    }

    pub fn store(&mut self, width: Width, base: Register, offset: i16, value: impl Into<Operand>) {
        match value.into() {
            Operand::Register(source) => self.push(STORE_REGISTER | width as u8, base, source as u8, offset, 0),
            Operand::Constant(constant) => self.push(STORE_CONSTANT | width as u8, base, 0, offset, constant),
        }
    }

    pub fn jump(&mut self, label: &'static str) {
        self.jumps.push((self.code.len(), label));
        self.push(JUMP, Register::R0, 0, 0, 0);
    }

    pub fn jump_if(&mut self, left: Register, condition: Condition, right: impl Into<Operand>, label: &'static str) {
        self.jumps.push((self.code.len(), label));
        self.push_with_operand(JUMP | condition as u8, left, right.into());
    }

    pub fn call(&mut self, helper: Helper) {
        self.push(CALL, Register::R0, 0, 0, helper as i32);
    }

    pub fn exit_with(&mut self, result: i32) {
        self.set(Register::R0, result);
        self.push(EXIT, Register::R0, 0, 0, 0);
    }

    /// Fills in the jumps' distances.
    pub fn finish(mut self) -> Vec<Instruction> {
        for (position, label) in self.jumps {
            let distance = self.labels[label] as i16 - position as i16 - 1;
            self.code[position][2..4].copy_from_slice(&distance.to_le_bytes());
        }
        self.code
    }

    fn push_with_operand(&mut self, opcode: u8, target: Register, operand: Operand) {
        match operand {
            Operand::Register(source) => self.push(opcode | FROM_REGISTER, target, source as u8, 0, 0),
            Operand::Constant(constant) => self.push(opcode, target, 0, 0, constant),
        }
    }

    fn push(&mut self, opcode: u8, target: Register, source: u8, offset: i16, constant: i32) {
        let mut instruction = [opcode, source << 4 | target as u8, 0, 0, 0, 0, 0, 0];
        instruction[2..4].copy_from_slice(&offset.to_le_bytes());
        instruction[4..].copy_from_slice(&constant.to_le_bytes());
        self.code.push(instruction);
    }
}

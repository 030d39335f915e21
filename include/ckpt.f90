! The calls of ckpt.h, for Fortran. Compile this file with the program: there is nothing to link.
module ckpt
  use, intrinsic :: iso_c_binding
  implicit none
  private
  public :: ckpt_checkpoint, ckpt_hold, ckpt_release

  integer, parameter, public :: CKPT_OK = 0, CKPT_RESTARTED = 1, CKPT_UNAVAILABLE = -1, CKPT_FAILED = -2

  interface
    type(c_funptr) function dlsym(handle, name) bind(c)
      import :: c_funptr, c_ptr, c_char
      type(c_ptr), value :: handle
      character(kind=c_char), intent(in) :: name(*)
    end function
  end interface

  abstract interface
    integer(c_int) function entry_point(request) bind(c)
      import :: c_int
      integer(c_int), value :: request
    end function
  end interface

contains

  integer function ask(request)
    integer, intent(in) :: request
    type(c_funptr) :: address
    procedure(entry_point), pointer :: found

    ask = CKPT_UNAVAILABLE
    address = dlsym(c_null_ptr, "ckpt_request_v1" // c_null_char)
    if (.not. c_associated(address)) return
    call c_f_procpointer(address, found)
    ask = found(int(request, c_int))
  end function

  integer function ckpt_checkpoint()
    ckpt_checkpoint = ask(1)
  end function

  integer function ckpt_hold()
    ckpt_hold = ask(2)
  end function

  integer function ckpt_release()
    ckpt_release = ask(3)
  end function

end module

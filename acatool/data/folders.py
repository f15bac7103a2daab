from acatool.data.listings import image_files as image_files  # SHIM
